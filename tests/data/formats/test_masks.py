import numpy as np
import pytest
from PIL import Image

from podium.data.formats.masks import find_masks


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("a/b(1).png a/b(2).png", "a/b(1)_mask.png a/b(1)_mask_1.png a/b(2)_mask.png"),
        ("COVID/images/C-1.png", "COVID/masks/C-1.png"),
        ("images/Tabby_1.jpg", "annotations/trimaps/Tabby_1.png"),
        ("nevus/ISIC_1.jpg", "nevus/ISIC_1_segmentation.png nevus/ISIC_1_superpixels.png"),
        ("Train_Input/ISIC_1.jpg", "Train_GroundTruth/ISIC_1_segmentation.png"),
        ("a/images/1.jpg", "a/masks/1_lesion.png"),
        ("a/1.jpg a/2.jpg", "a/1_mask.png a/2_mask.png a/3_mask.png"),
        ("train/1.jpg", "train_masks/1_mask.gif"),
        ("JPEGImages/1.jpg", "SegmentationClass/1.png"),
        ("a/img_1.png", "a/mask_1.png"),
        ("mask_study/a/1.png", "mask_study/a/1_mask.png"),
        ("mask/1.jpg no_mask/1.jpg with_mask/1.jpg hats/1.jpg masks/1.jpg", ""),
        ("worn/1_Mask.jpg bare/1.jpg damask/1.jpg a/with_mask_1.jpg a/with_mask_2.jpg", ""),
    ],
)
def test_a_mask_has_its_photos_path_but_for_a_word(tmp_path, photos, masks):
    assert find_masks(tmp_path, f"{photos} {masks}".split()) == set(masks.split())


def test_pixels_decide_where_only_the_name_is_a_photos(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (16, 16), dtype=np.uint8)
    flat = noise // 128 * 255
    files = {"test/cut/0.png": noise, "ground_truth/cut/0_mask.png": flat}
    files |= {"mask/0.png": noise, "label/drawing.png": flat}
    for name, pixels in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name)
    assert find_masks(tmp_path, list(files)) == {"ground_truth/cut/0_mask.png"}
