"""The examples, the docs and the layers stay true to the code."""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools"))
from check_layers import cycle, may_include  # noqa: E402


def output_of(program, *args):
    return subprocess.check_output(
        [ROOT / "build" / program, *args], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
    )


def tutorial_blocks(language):
    page = (ROOT / "docs/tutorial.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


class Examples(unittest.TestCase):
    def assert_same_but_for_rounding(self, printed, shown, delta):
        # The last digit depends on the instruction set.
        number = re.compile(r"-?\d+\.\d+")
        self.assertEqual(number.sub("N", printed), number.sub("N", shown))
        for got, want in zip(number.findall(printed), number.findall(shown), strict=True):
            self.assertAlmostEqual(float(got), float(want), delta=delta)

    def test_the_readme_shows_what_its_example_prints(self):
        printed = output_of("plait", "run", "examples/contrastive.json", "--devices", "cpu")
        shown = re.search(r"^loss .*?(?=^```)", (ROOT / "README.md").read_text(), re.M | re.S)[0]
        self.assert_same_but_for_rounding(printed, shown, 2e-6)

    def test_the_readme_quotes_its_python_example(self):
        quoted = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        self.assertIn(quoted, (ROOT / "examples/python/embed.py").read_text())

    def test_the_tutorial_shows_what_its_program_prints(self):
        printed = output_of("examples/example-tutorial")
        self.assert_same_but_for_rounding(printed, "".join(tutorial_blocks("text")), 1.5e-4)

    def test_the_tutorial_quotes_its_program(self):
        program = (ROOT / "examples/tutorial.cc").read_text()
        snippets = tutorial_blocks("cpp")
        self.assertTrue(snippets)
        for snippet in snippets:
            self.assertIn(" ".join(snippet.split()), " ".join(program.split()))

    def test_the_cpp_example_prints_the_whole_gradient(self):
        self.assertEqual(output_of("examples/example-sequence_parallel"), "1.04853 2.53137\n")

    def test_the_minilm_graph_is_what_its_program_saves(self):
        with tempfile.TemporaryDirectory() as scratch:
            output_of("examples/example-minilm", f"{scratch}/graph.json")
            saved = Path(scratch, "graph.json").read_text()
        self.assertEqual(saved, (ROOT / "examples/minilm/graph.json").read_text())

    def test_minilm_moves_only_two_all_reduces_a_layer(self):
        options = ["--dim", "batch=4,seq=10", "--mesh", "dp=2,tp=2", "--json"]
        plan = json.loads(output_of("plait", "plan", "examples/minilm/graph.json", *options))
        all_reduce = 2 * (4 * 10 * 384 * 4)
        self.assertEqual(plan["moved_bytes"], 6 * 2 * all_reduce)


class Docs(unittest.TestCase):
    def test_the_operator_list_is_current(self):
        self.assertIn(output_of("plait", "ops"), (ROOT / "docs/operators.md").read_text())

    def test_every_option_is_documented(self):
        manual = (ROOT / "docs/cli.md").read_text()
        for command in ["run", "bench", "plan", "check"]:
            for option in re.findall(r"--[a-z-]+", output_of("plait", command, "--help")):
                self.assertIn(option, manual)

    def test_every_option_of_generate_is_documented(self):
        manual = (ROOT / "docs/cli.md").read_text() + (ROOT / "docs/generation.md").read_text()
        for option in re.findall(r"--[a-z-]+", output_of("plait", "generate", "--help")):
            self.assertIn(option, manual)

    def test_links_lead_somewhere(self):
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]:
            for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                if anchor:
                    self.assertIn(anchor, anchors_of(target), f"{page.name}: {path}")


class Layers(unittest.TestCase):
    def test_includes_may_point_down_but_not_up(self):
        self.assertTrue(may_include("ops/norm/norm.cc", "plait/comm/sharding/mesh.h"))
        self.assertFalse(may_include("graph/ir/graph.cc", "plait/ops/builtin.h"))
        self.assertFalse(may_include("graph/ir/graph.cc", "../ops/builtin.h"))
        self.assertTrue(may_include("tools/cli/job.cc", "plait/plait.h"))
        self.assertFalse(may_include("tools/cli/job.cc", "plait/graph/ir/program.h"))

    def test_folders_may_not_form_a_cycle(self):
        chain = [("ops/a/x.cc", "plait/ops/b/y.h"), ("ops/b/y.cc", "plait/ops/c/z.h")]
        self.assertEqual(cycle([*chain, ("ops/a/x.cc", "plait/ops/a/x.h")]), [])
        self.assertEqual(len(cycle([*chain, ("ops/c/z.h", "plait/ops/a/x.h")])), 3)
