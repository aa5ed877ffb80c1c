from ioukit.cli import main

main()
