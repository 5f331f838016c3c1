"""Writes the manual's C++ snippets as one source file, so that the build compiles them: OUTPUT."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

UNCHECKED_LANGUAGES = ("", "cmake", "json", "text")

# What a snippet may take as given.
HEAD = """#include <hearth/data/dbn.hpp>
#include <hearth/data/graph_files.hpp>
#include <hearth/data/market_files.hpp>
#include <hearth/hearth.hpp>
#include <hearth/models.hpp>
#include <torch/torch.h>
#pragma GCC diagnostic ignored "-Wunused"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
extern hearth::HardwareManager hw;
extern torch::nn::Linear model;
extern torch::optim::Adam optimizer;
extern hearth::TrainStep step;
extern torch::Tensor x, y;
"""


def main() -> None:
    parts = [HEAD]
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        blocks = list(re.finditer(r"^```(\S*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
        if 2 * len(blocks) != text.count("```"):
            sys.exit(f"{page}: a code block is indented or not closed, so it cannot be checked")
        for block in blocks:
            language, code = block.groups()
            if language == "python":
                compile(code, page, "exec")
            elif language == "sh":
                subprocess.run(["bash", "-n"], input=code, text=True, check=True)
            elif language == "cpp":
                line = text.count("\n", 0, block.start(2)) + 1
                placed = f'#line {line} "{page.relative_to(ROOT)}"\n{code}'
                name = f"snippet_{len(parts)}"
                whole = "int main(" in code
                parts.append(
                    placed.replace("int main(", f"auto {name}(")
                    if whole
                    else f"void {name}() {{\n{placed}}}\n"
                )
            elif language not in UNCHECKED_LANGUAGES:
                sys.exit(f"{page}: a code block is in {language!r}; expected cpp, python or sh")
    Path(sys.argv[1]).write_text("".join(parts))


if __name__ == "__main__":
    main()
