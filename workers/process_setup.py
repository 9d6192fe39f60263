"""Configuring a process that only measures photographs."""

import cv2


def tune_process() -> None:
    # Parallelism is by process.
    cv2.setNumThreads(1)
