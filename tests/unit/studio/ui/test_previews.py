import base64
import io

import numpy as np
from PIL import Image

from h3_studio.ui.previews import encode_preview


def test_mask_preview_shows_the_selected_region(shared_data):
    url = encode_preview(shared_data / "inputs" / "erased-mask.png", None, 0, 96, is_mask=True)
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    region = np.asarray(image.convert("L")) > 127
    assert region[:32, :32].sum() == region.sum() == 32 * 32
