"""What comes in and goes out: intake, DICOM, the reconciler, export and the review page."""
