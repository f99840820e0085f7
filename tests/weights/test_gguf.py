import random

import gguf
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.weights import gguf as ours
from runner.weights.mapped import MappedFile
from runner.weights.quantize import Quantized, dense
from runner.weights.rwkv import open_rwkv
from support.checkpoints import expected_logits, rwkv_logits
from support.gguf_files import Kind, write_gguf
from support.random_weights import random_rwkv
from support.text import prompt_of, tiny_weights

PIECES = [b"", *(bytes([byte]) for byte in range(256)), b"\\n", "é'\"".encode(), b"\n\n"]


@pytest.mark.parametrize("version", ["6", "7"])
@pytest.mark.parametrize("kind", [Kind.F32, Kind.F16, Kind.BF16], ids=lambda kind: kind.name)
def test_a_float_file_gives_the_originals_logits(version, kind, tmp_path):
    write_gguf(tmp_path / "a.gguf", random_rwkv(version), kind, halved_every=version == "6")
    checkpoint = open_rwkv(tmp_path / "a.gguf")
    assert checkpoint.bits is None
    expected = expected_logits(f"rwkv{version}")
    np.testing.assert_allclose(rwkv_logits(checkpoint.tensors), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("version", "kind", "head"),
    [("7", Kind.Q8_0, None), ("6", Kind.Q4_0, Kind.Q8_0), ("7", Kind.Q4_1, Kind.Q8_0)],
)
def test_quantised_blocks_keep_their_levels_and_a_finer_head_its_own(
    version, kind, head, tmp_path, backend_name
):
    path = tmp_path / "a.gguf"
    rounded = write_gguf(path, random_rwkv(version), kind, head, halved_every=version == "6")
    bits, tensors = int(kind.name[1]), open_rwkv(path).tensors
    for name, wanted in (("blocks.1.ffn.value.weight", bits), ("head.weight", 8)):
        assert isinstance(tensors[name], Quantized) and tensors[name].bits == wanted
        np.testing.assert_allclose(dense(tensors[name]), rounded[name], atol=1e-7)
    assert runner.load_rwkv(path, backend=backend_name).precision == f"int{bits}"
    expected = rwkv_logits(rounded)
    for stored in (path, runner.convert(path, tmp_path / "converted")):
        logits = rwkv_logits(open_rwkv(stored).tensors, open_backend(backend_name, f"int{bits}"))
        assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "bits", "error"), [(Kind.Q4_K, 4, 1e-6), (Kind.Q6_K, 8, 0.01)])
def test_k_quants_have_the_packages_values(kind, bits, error, tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(3, 2, gguf.GGML_QUANT_SIZES[kind][1]))
    blocks = blocks.astype(np.uint8)
    scales = blocks[..., :4] if kind == Kind.Q4_K else blocks[..., -2:]
    scales.view(np.float16)[:] = [0.001, 0.002][: scales.shape[-1] // 2]
    (tmp_path / "blocks").write_bytes(blocks.tobytes())
    rows = blocks.reshape(3, -1)
    matrix = ours._Stored(MappedFile(tmp_path / "blocks"), 0, kind, rows.shape).matrix(4, 1.0)
    expected = gguf.dequantize(rows, kind)
    assert (matrix.bits, matrix.pinned) == (bits, bits == 8)
    np.testing.assert_allclose(dense(matrix), expected, atol=error * np.abs(expected).max())


def test_a_gguf_files_vocabulary_and_name_are_used_and_survive_converting(tmp_path):
    path = tmp_path / "a.gguf"
    write_gguf(path, tiny_weights(vocabulary=264), pieces=PIECES, name="Rwkv7 G1a 0.1B")
    for stored in (path, runner.convert(path, tmp_path / "converted")):
        model = runner.load_rwkv(stored)
        assert model.encode("\\né'\"\n\n\0") == [257, 258, 259, 1]
        assert model.decode([0, 263]) == ""
        assert prompt_of(model, "Hi").endswith("</think")


def test_a_repo_of_several_lists_them_and_one_is_fetched_alone(hub, tmp_path):
    write_gguf(tmp_path / "a.gguf", tiny_weights())
    hub.publish("acme/model", {"q4.gguf": tmp_path / "a.gguf", "q8.gguf": b"GGUF"})
    with pytest.raises(runner.ModelError, match=r"acme/model:q8\.gguf"):
        open_rwkv("acme/model")
    open_rwkv("acme/model:q4.gguf")
    assert hub.downloads() == {"q4.gguf"}


def test_another_architecture_is_refused_by_name(tmp_path):
    write_gguf(tmp_path / "a.gguf", tiny_weights())
    data = (tmp_path / "a.gguf").read_bytes()
    (tmp_path / "b.gguf").write_bytes(data.replace(b"rwkv7", b"llama"))
    with pytest.raises(runner.ModelError, match="'llama'"):
        open_rwkv(tmp_path / "b.gguf")
    with pytest.raises(runner.ModelError, match="GGUF"):
        runner.load_whisper(tmp_path / "a.gguf")


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_claims_countless_tensors_is_refused(tmp_path):
    write_gguf(path := tmp_path / "a.gguf", random_rwkv("7"))
    path.write_bytes(path.read_bytes()[:8] + (10**9).to_bytes(8, "little") + path.read_bytes()[16:])
    with pytest.raises(runner.ModelError, match="over the limit of 20,000 tensors"):
        open_rwkv(path)


def test_a_damaged_file_is_refused_or_loads(tmp_path):
    write_gguf(
        tmp_path / "a.gguf", tiny_weights(layers=1, vocabulary=264), Kind.Q8_0, pieces=PIECES
    )
    whole, draw, refused = (tmp_path / "a.gguf").read_bytes(), random.Random(0), 0
    for trial in range(60):
        data = bytearray(whole if trial % 6 else whole[: draw.randrange(4, len(whole))])
        for _ in range(2):
            data[draw.randrange(min(len(data), 7000))] = draw.randrange(256)
        (path := tmp_path / f"{trial}.gguf").write_bytes(data)
        try:
            runner.load_rwkv(path)
        except runner.ModelError:
            refused += 1
    assert 10 <= refused < 60
