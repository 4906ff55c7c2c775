"""The filter for the pose, motion and shape of each object, and the parts that it is built from."""
