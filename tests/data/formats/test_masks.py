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
    assert find_masks(tmp_path, save(tmp_path, files)) == {"ground_truth/cut/0_mask.png"}


def save(root, files):
    for name, pixels in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return list(files)


PHOTO = np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8)
FLAT = PHOTO[..., 0] // 128 * 255


@pytest.mark.parametrize("name", ["a/1_anno.bmp", "a/1-manual1.png", "a/1.png"])
def test_a_flat_picture_named_after_a_photo_is_its_mask(tmp_path, name):
    others = {"a/1.bmp": PHOTO, "a/1_flipped.bmp": PHOTO, "b/1.bmp": FLAT, "b/1_bold.bmp": FLAT}
    assert find_masks(tmp_path, save(tmp_path, others | {name: FLAT})) == {name}


def test_colour_photos_are_no_masks_for_a_word_in_their_folders_name(tmp_path):
    files = {"Mustang/1.png": PHOTO, "Mustang GT/1.png": PHOTO}
    files |= {"Trout/1.png": PHOTO, "Trout GT/1.png": FLAT}
    assert find_masks(tmp_path, save(tmp_path, files)) == {"Trout GT/1.png"}
