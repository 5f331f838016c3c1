"""`./dev docs` must fail on each kind of public name that has no comment."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Each line that holds "bare" or "Bare" declares one name without a comment.
GAPS = """\
#pragma once
namespace hearth {
class HEARTH_API BareClass {
  int private_field;
};
struct BareEmptyStruct {};
class BareError : public c10::Error {};
HEARTH_API void bare_function();
static void bare_static_function() {}
using BareAlias = int;
inline constexpr int kBareConstant = 1;

/// It has a comment.
struct Layer : torch::nn::Module {
  explicit Layer(int bare_constructor);
  void bare_method();
  void pretty_print(std::ostream& bare_override) const override;
  int bare_field = 0;
  TORCH_ARG(int64_t, bare_option) = 1;

 protected:
  void bare_protected_method();
};

TORCH_MODULE(BareHolder);

/// It has a comment.
enum class Kind {
  Described,  ///< It has a comment.
  BareValue,
};
}  // namespace hearth
"""

WITHOUT_ANY_COMMENT = """\
#define HEARTH_BARE_MACRO 1
void bare_global_function();
namespace hearth::fresh {
void bare_function_in_a_new_namespace();
struct BareStruct {
  int bare_field;
};
}
"""

NOT_PUBLIC = """\
#pragma once
namespace hearth {
namespace detail {
struct Helper { int field; };
void help();
}
/// It has a comment.
class Described {
  int field_;
  void method();
};
}
"""


@pytest.fixture
def run_docs(tmp_path):
    """Runs the command on a copy of the headers, to which it adds one."""
    for folder in "docs", "environments", "include", "tools":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "dev", tmp_path)

    def run(header):
        (tmp_path / "include/hearth/added.hpp").write_text(header)
        command = [tmp_path / "dev", "docs"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if "docs needs Doxygen" in done.stderr or "could not make" in done.stderr:
            pytest.skip(done.stderr.splitlines()[-1])
        return done

    return run


@pytest.mark.parametrize("header", [GAPS, WITHOUT_ANY_COMMENT], ids=["gaps", "no comment at all"])
def test_each_name_without_a_comment_is_an_error_with_its_line(run_docs, header):
    done = run_docs(header)
    assert done.returncode != 0
    for number, line in enumerate(header.splitlines(), 1):
        assert (f"added.hpp:{number}: " in done.stderr) == ("bare" in line.lower()), line


def test_details_and_private_members_need_no_comment(run_docs, tmp_path):
    done = run_docs(NOT_PUBLIC)
    assert done.returncode == 0, done.stderr
    classes = (tmp_path / "build/docs/annotated.html").read_text()
    assert "Described" in classes
    assert "Helper" not in classes
