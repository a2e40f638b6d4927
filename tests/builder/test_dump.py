import pytest
from click.testing import CliRunner

from aotpack.builder import BuildError, build
from aotpack.cli.main import main

STAGES = [
    *("export", "flatten", "recognize_rotations", "unshuffle_heads", "merge_duplicates"),
    *("shuffle_weights", "merge_sibling_linears", "fuse_gated_activations"),
    *("hoist_row_selection", "decompose", "quantize", "target_rules"),
]


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [
        ("cpu", "programs.c", "paged_attention("),
        ("xpu", "decoder.xml", "PagedAttention"),
        ("cuda", "decoder.onnx.txt", "PagedAttention"),
    ],
)
def test_each_stage_is_written_in_order_and_then_the_code(
    target, code, words, checkpoint, tmp_path
):
    model, folder = str(checkpoint("llama")), tmp_path / "dump"
    flags = ["--target", target, "--no-verify", "--dump", str(folder), "-o", str(tmp_path / "m")]
    assert CliRunner().invoke(main, ["build", model, *flags]).exit_code == 0
    texts = {path.name[4:]: path.read_text() for path in sorted(folder.iterdir())}
    assert list(texts) == [*(f"decoder-{stage}.txt" for stage in STAGES), code]
    assert words in texts[code]
    assert "gated_activation" not in texts["decoder-merge_sibling_linears.txt"]
    assert "gated_activation(x=" in texts["decoder-fuse_gated_activations.txt"]
    assert "weight=<lm_head.weight int8[475, 72]>" in texts["decoder-quantize.txt"]


def test_a_folder_that_has_files_or_cannot_be_made_is_refused(checkpoint, tmp_path):
    (taken := tmp_path / "taken").touch()
    with pytest.raises(BuildError, match=r"cannot dump into .*taken"):
        build(checkpoint("llama"), output=tmp_path / "m.pkg", dump=taken)
    with pytest.raises(BuildError, match="it is not empty"):
        build(checkpoint("llama"), output=tmp_path / "m.pkg", dump=tmp_path)
    assert list(tmp_path.iterdir()) == [taken]
