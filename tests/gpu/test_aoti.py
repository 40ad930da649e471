import pytest

import h3_aoti
from tests.support.toy_blocks import make_toy_stack

pytestmark = pytest.mark.usefixtures("isolated_inference")


def test_offsets_beyond_int32(tmp_path):
    seq_len, inner_size = 104_000, 21_504  # the size of the released model's QKV projection
    assert seq_len * inner_size > 2**31
    ranges = {"rows": (2, h3_aoti.MAX_SEQ_LEN), "timesteps": (1, 8)}
    stack = make_toy_stack(inner_size=inner_size, ranges=ranges, check_lengths=(seq_len, 333), tolerance=1e-3)
    list(h3_aoti.build([stack], tmp_path, "cuda"))
    check = h3_aoti.read_manifest(tmp_path / "package")["stacks"][stack.name]["checks"][0]
    assert check["rows"] == seq_len
    assert check["error"] < 1e-3
