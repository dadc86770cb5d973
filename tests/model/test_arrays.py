import numpy as np
import pytest
import torch

from enginesmith.model.arrays import NUMPY_DTYPES, as_bytes, cast, is_finite

EVERY_16_BITS = np.arange(1 << 16, dtype=np.uint16)
# Every tie between neighbours of both 16-bit dtypes, and the values on either side of it.
AROUND_TIES = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12) + np.uint32([0, 1, 0xFFF])


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("source", ["bfloat16", "float16", "float32"])
def test_every_cast_gives_pytorchs_bits(source, target):
    bits = AROUND_TIES.ravel() if source == "float32" else EVERY_16_BITS
    expected = torch.from_numpy(bits).view(getattr(torch, source)).to(getattr(torch, target))

    result = cast(bits.view(NUMPY_DTYPES[source]), target)

    numbers = ~expected.isnan().numpy()
    assert bytes(as_bytes(result[numbers])) == expected[numbers].view(torch.uint8).numpy().tobytes()
    assert np.isnan(result[~numbers].astype(np.float32)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_non_finite_value_is_found_among_all_the_finite_ones(dtype):
    values = EVERY_16_BITS.view(NUMPY_DTYPES[dtype])
    finite = np.isfinite(values.astype(np.float32))
    assert is_finite(values[finite])
    assert not any(is_finite(np.append(values[finite], value)) for value in values[~finite])
