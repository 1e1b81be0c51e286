"""The kind that docs/how-to/add-a-model-kind.md adds works, and the page shows its files as they are."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from evenkeel.jobs.spec.job import Job
from support.common import ROOT

PAGE = ROOT / "docs/how-to/add-a-model-kind.md"
EXAMPLE = ROOT / "docs/examples/model_kind"


def import_as(name, file, patch):
    spec = spec_from_file_location(name, EXAMPLE / file)
    module = module_from_spec(spec)
    patch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def example_tests():
    """Follows the page in this process: each file gets its module's name, and the spec joins `ModelSpec`."""
    with pytest.MonkeyPatch.context() as patch:
        section = import_as("evenkeel.jobs.spec.models.fm", "fm_spec.py", patch).FmSpec
        import_as("evenkeel.jobs.models.fm", "fm_model.py", patch)
        tests = import_as("test_fm", "fm_tests.py", patch)
        patch.setattr(tests, "EXAMPLES", EXAMPLE)
        field = Job.model_fields["model"]
        patch.setattr(field, "annotation", field.annotation | section)
        Job.model_rebuild(force=True)
        yield tests
    Job.model_rebuild(force=True)


@pytest.mark.long
def test_the_kind_on_the_page_trains_predicts_and_exports(example_tests, tmp_path):
    page = PAGE.read_text()
    for name in ("fm_spec.py", "fm_model.py", "fm.yaml", "fm_tests.py"):
        assert f"\n{(EXAMPLE / name).read_text()}```" in page, f"the page does not show {name} as it is"
    registry = (ROOT / "jobs/spec/models/__init__.py").read_text()
    assert registry[registry.index("ModelSpec = ") :] in page.replace("FmSpec | ", "")

    example_tests.test_the_interactions_equal_the_sum_over_pairs()
    example_tests.test_embeddings_of_different_widths_are_refused()
    example_tests.test_it_learns_and_its_export_agrees_with_predict(tmp_path)
