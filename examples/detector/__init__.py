"""Train a small detector with each loss, on a directory of images with Pascal VOC labels."""
