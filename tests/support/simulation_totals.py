"""Reference totals for the DIoU paper's simulation."""

# Millions at steps 50 and 200: ten times the totals for 500 centres, from an independent program.
TRUE_GRADIENT_TOTALS = {
    "iou": (6.059, 5.884),
    "giou": (1.937, 0.029),
    "diou": (2.856, 0.052),
    "ciou": (2.490, 0.007),
}
