"""What a clinic can be told to do for a patient."""

# In descending order of urgency. Only a person's record leads to `under_care`.
REFER, REVIEW, RETAKE, ROUTINE, UNDER_CARE = ACTIONS = (
    "refer",
    "review",
    "retake",
    "routine",
    "under_care",
)
EYE_NAMES = {"R": "right eye", "L": "left eye", "": "eye not stated"}
