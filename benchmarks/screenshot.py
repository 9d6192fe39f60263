"""Generates the README's screenshot of the review page, from scikit-image's CC0 retina alone.

    python -m benchmarks.screenshot docs/images/review.png

The other eye and the earlier visits are that photograph, mirrored and rotated.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

from tests.helpers import photographs, review

_VISITS = ("20230314", "20240502", "20250619")
_NAME_PATTERN = r"(?P<patient>\w+)-(?P<date>\d{8})-(?P<eye>[LR])"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("png", type=Path)
    png_path = parser.parse_args().png
    with tempfile.TemporaryDirectory() as directory:
        names = [f"Sample-{date}-{eye}.jpg" for date in _VISITS for eye in "LR"]
        images = [
            photographs.make_photograph(seed, len(data.retina())) for seed in range(len(names))
        ]
        images[-2] = data.retina()
        for name, rgb in zip(names, images, strict=True):
            Path(directory, name).write_bytes(photographs.encode_image(rgb))
        output_directory = Path(directory, "results")
        arguments = ["run", directory, "--out", output_directory, "--name-pattern", _NAME_PATTERN]
        subprocess.run([sys.executable, "-m", "opticdisc", *arguments], check=True)
        with review.serve_review_page(output_directory) as url, review.launch_chromium() as browser:
            page = browser.new_page(viewport={"width": 1360, "height": 850})
            page.goto(f"{url}&status=all&patient={names[-2]}")
            page.get_by_label("Grading as").fill("grader")
            with page.expect_response("**/api/page/name"):
                page.keyboard.press("Enter")
            page.locator(".card").click()
            page.locator("body.ready").wait_for()
            page.mouse.move(0, 0)
            screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    png_path.parent.mkdir(parents=True, exist_ok=True)
    # Six bits per channel halve the file size.
    ImageOps.posterize(screenshot, 6).save(png_path, optimize=True)
    print(f"{png_path}: {png_path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main()
