"""Times a step: the fp32 baseline, autotune, precisions and scaling."""
