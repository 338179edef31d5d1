"""Each patch's reproducer on cuda."""

import pytest

from compatshim import catalog, versions
from compatshim.proof.verdicts import prove


@pytest.mark.gpu
@pytest.mark.parametrize("patch_id", catalog.files())
def test_on_cuda(patch_id):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch sees no CUDA device")
    if out_of_range := versions.refusal(catalog.declarations()[patch_id].when):
        pytest.skip(out_of_range.reason)
    result = prove(patch_id, "cuda")
    if result.verdict == "not run":
        pytest.skip(result.note)
    assert result.verdict in ("proven", "not needed"), f"{result.note}\n{result.output}"
