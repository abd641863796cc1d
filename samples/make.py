"""Make the sample pictures and tensors: python samples/make.py"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

HERE = Path(__file__).parent


def scene(width, height):
    """A house under the sun: edges in every direction, flat areas and a gradient."""
    sky = np.linspace((70, 130, 220), (215, 230, 250), 960)[:, None].repeat(1280, axis=1)
    image = Image.fromarray(sky.astype(np.uint8))
    pen = ImageDraw.Draw(image)
    pen.ellipse((920, 90, 1160, 330), fill=(255, 215, 70))
    pen.ellipse((-400, 620, 900, 1400), fill=(90, 160, 80))
    pen.ellipse((500, 680, 1700, 1400), fill=(60, 130, 70))
    pen.rectangle((240, 440, 640, 780), fill=(245, 235, 215))
    pen.polygon([(190, 440), (440, 220), (690, 440)], fill=(180, 60, 50))
    pen.rectangle((300, 580, 400, 780), fill=(100, 65, 40))
    pen.rectangle((470, 530, 590, 650), fill=(50, 80, 130))
    for left in range(740, 1240, 60):
        pen.rectangle((left, 700, left + 24, 860), fill=(250, 250, 250))
    return image.resize((width, height), Image.Resampling.LANCZOS)


def main():
    scene(64, 48).save(HERE / "image.png")
    scene(320, 240).save(HERE / "photo.jpg", quality=90)
    one_channel = [[2, 2, 2, 1], [2, 1, 2, 2], [1, 2, 1, 2], [1, 2, 1, 1]]
    three_channels = [
        [[2, 1, 2], [2, 2, 1], [2, 2, 2], [1, 1, 1]],
        [[1, 2, 2], [2, 2, 1], [1, 1, 1], [2, 2, 2]],
        [[1, 1, 2], [1, 1, 1], [1, 2, 2], [2, 2, 2]],
        [[2, 1, 2], [2, 2, 1], [2, 2, 2], [1, 1, 1]],
    ]
    np.save(HERE / "keras_1ch.npy", np.reshape(one_channel, (1, 4, 4, 1)))
    np.save(HERE / "keras_3ch.npy", np.reshape(three_channels, (1, 4, 4, 3)))
    random = np.random.default_rng(0)
    for name, shape in {"x": (1, 3, 8, 8), "w": (4, 3, 3, 3), "b": (4,)}.items():
        np.save(HERE / f"{name}.npy", random.standard_normal(shape).round(1).astype(np.float32))
    for_hardware(*(np.load(HERE / f"{name}.npy") for name in "xwb"))


def for_hardware(x, w, b):
    """The float layer quantised as TFLite does it, channels last; and a small grey picture."""
    folder, input_scale, input_zero = HERE / "hardware", 0.025, -9
    scales = np.abs(w).max((1, 2, 3)) / 127
    np.savetxt(folder / "scales.csv", scales, "%.9g")
    np.save(
        folder / "x.npy",
        (np.rint(x / input_scale) + input_zero).clip(-128, 127).astype(np.int8).transpose(0, 2, 3, 1).copy(),
    )
    np.save(folder / "w.npy", np.rint(w / scales[:, None, None, None]).astype(np.int8).transpose(0, 2, 3, 1).copy())
    np.save(folder / "b.npy", np.rint(b / (input_scale * scales)).astype(np.int32))
    np.save(folder / "grey.npy", scene(16, 12).convert("L"))


if __name__ == "__main__":
    main()
