"""The `opticdisc` command, with the rendering of masks and overlays disabled.

Their cost per photograph is constant, and a million would fill the disk and take an hour.
"""

from opticdisc import cli
from opticdisc.local.runner import Runner

if __name__ == "__main__":
    Runner.render_images = lambda *_: None
    cli.main()
