"""Fails unless the route without conda finds a wheel of every package for a platform of uv's."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

REQUIREMENTS = Path(__file__).resolve().parents[2] / "environments" / "requirements.txt"
OLDEST_PYTHON = "3.11"  # Debian 12's
OLDEST_MACOS = "14.0"


def main(platform: str) -> None:
    """pip would choose each package's dependencies by this machine's platform, and uv does not."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        subprocess.run([*pip, "--target", folder, "uv"], check=True)
        resolve = [f"{folder}/bin/uv", "pip", "compile", "--quiet", "--only-binary=:all:"]
        resolve += ["--python-version", OLDEST_PYTHON, "--python-platform", platform]
        variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
        subprocess.run(
            [*resolve, REQUIREMENTS], check=True, env=variables, stdout=subprocess.DEVNULL
        )
    print(f"Every requirement has a wheel for {platform}")


if __name__ == "__main__":
    main(sys.argv[1])
