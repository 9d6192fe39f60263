"""The segmentation methods, by name.

Each name identifies a module in `workers/methods`, a queue, and a key in policies.
"""

METHODS = ("asm", "eht", "sc", "net")

# The method whose cup gives the CDR where none is supplied.
CUP_METHOD = "net"
# A contour's sources other than a method: a grader, or a mask supplied with the file.
PERSON, SUPPLIED = "person", "supplied"
