"""The cases that time whole commands, from start-up to the written file."""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.models import SAMPLES
from tests.benchmarks.timing import Case

PYTHON = sys.executable
CONVCLI = Path(sys.executable).with_name("convcli")
RANDOM = np.random.default_rng(0)

OPENCV = """import os, sys, cv2, numpy
kernel, folder, ending = numpy.loadtxt(sys.argv[1], delimiter=",", dtype="f4"), sys.argv[2], sys.argv[3][-3:]
for path in sys.argv[3:]:
    out = cv2.filter2D(cv2.imread(path), -1, kernel, borderType=cv2.BORDER_REPLICATE)
    cv2.imwrite(os.path.join(folder, os.path.basename(path)), out, [cv2.IMWRITE_JPEG_QUALITY, 92] * (ending == "jpg"))
"""
OPENCV_EDGES = """import sys, cv2
x, border = cv2.imread(sys.argv[1]), cv2.BORDER_REPLICATE
edges = cv2.magnitude(*(cv2.Sobel(x, cv2.CV_32F, *order, borderType=border) for order in ((0, 1), (1, 0))))
cv2.imwrite(sys.argv[2], cv2.normalize(edges, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U), [cv2.IMWRITE_JPEG_QUALITY, 92])
"""
OPENCV_UNSHARP = """import sys, cv2
x = cv2.imread(sys.argv[1])
soft = cv2.GaussianBlur(x, (17, 17), 2, borderType=cv2.BORDER_REPLICATE)
cv2.imwrite(sys.argv[2], cv2.addWeighted(x, 1.7, soft, -0.7, 0), [cv2.IMWRITE_JPEG_QUALITY, 92])
"""
LITERT = """import sys, numpy
from ai_edge_litert.interpreter import Interpreter, OpResolverType
model = Interpreter(sys.argv[1], experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
model.allocate_tensors()
model.set_tensor(model.get_input_details()[0]["index"], numpy.load(sys.argv[2]))
model.invoke()
numpy.save(sys.argv[3], model.get_tensor(model.get_output_details()[0]["index"]))
"""
TORCH = """import sys, numpy, torch
x, w = (torch.from_numpy(numpy.load(path)) for path in sys.argv[1:3])
numpy.save(sys.argv[3], torch.nn.functional.conv2d(x, w, padding="same").numpy())
"""
SCIPY_LARGE = """import sys, numpy, scipy.signal
numpy.save(sys.argv[3], scipy.signal.oaconvolve(numpy.load(sys.argv[1]), numpy.load(sys.argv[2])[::-1, ::-1], "valid"))
"""


def photo(width, height, real=None):
    """Detail at every scale, and sensor noise."""
    if real:
        return Image.open(real).convert("RGB").resize((width, height), Image.Resampling.LANCZOS)
    total = RANDOM.normal(0, 2, (height, width, 3)).astype(np.float32)
    for cell, strength in ((400, 1), (100, 0.5), (25, 0.25), (6, 0.1)):
        coarse = Image.fromarray(RANDOM.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8))
        total += (
            (np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.float32) - 128) * strength * 0.7
        )
    return Image.fromarray((total + 128).clip(0, 255).astype(np.uint8))


def write_kernel(folder, size):
    kernel = RANDOM.random((size, size))
    kernel /= kernel.sum()
    np.savetxt(folder / f"{size}.csv", kernel, delimiter=",")
    np.savetxt(folder / f"{size}.mat", kernel, header=f"{size} {size}", comments="")
    np.savetxt(folder / f"{size}.im", kernel, header=f"{size}x{size}:", comments="", fmt="%.9f")
    return folder / str(size)


def pictures_agree(folder, name):
    def agree(peer, *_):
        ours, theirs = (np.asarray(Image.open(folder / each / name), int) for each in ("ours", peer.split()[0]))
        is_rough = name.endswith("jpg") or peer == "vips gaussblur"  # Its weights are small whole numbers.
        assert np.abs(ours - theirs).mean() < (2.5 if is_rough else 1), peer
        if name.endswith("png"):
            Image.open(folder / "ours" / name).save(default := io.BytesIO(), "PNG")
            assert (folder / "ours" / name).stat().st_size <= 1.15 * default.tell(), "our PNG is too large"

    return agree


def arrays_agree(folder):
    def agree(peer, *_):
        ours, theirs = np.load(folder / "ours.npy"), np.load(folder / "theirs.npy")
        assert np.abs(ours - theirs).max() <= 2e-4 * np.abs(ours).max(), peer

    return agree


def ours(folder, inputs, kernel):
    return f"{CONVCLI} filter {inputs} --kernel {kernel} -o {folder}/ours/"


def photos(folder, size, kernel_sizes, real):
    image = photo(*size, real)
    for ending, option in (("png", ""), ("jpg", "[Q=92,subsample-mode=on]")):
        image.save(source := folder / f"photo.{ending}", quality=92)
        for side in kernel_sizes:
            kernel = write_kernel(folder, side)
            magick = f'-morphology Correlate "$(cat {kernel}.im)"' + " -quality 92 -sampling-factor 2x2" * bool(option)
            peers = {
                "vips": f"vips conv {source} '{folder}/vips/{source.name}{option}' {kernel}.mat",
                "OpenCV": f"{PYTHON} {folder}/opencv.py {kernel}.csv {folder}/OpenCV {source}",
                "ImageMagick": f"convert {source} {magick} {folder}/ImageMagick/{source.name}",
            }
            name = f"{size[0]}x{size[1]} {ending}, {side}x{side}"
            yield Case(name, ours(folder, source, f"{kernel}.csv"), peers, pictures_agree(folder, source.name))


def blurs(folder, size, real):
    image = photo(*size, real)
    for ending, option in (("png", ""), ("jpg", "[Q=92,subsample-mode=on]")):
        image.save(source := folder / f"photo.{ending}", quality=92)
        for sigma in (2, 8):
            target = f"'{folder}/vips/{source.name}{option}'"
            peers = {"vips gaussblur": f"vips gaussblur {source} {target} {sigma} --min-ampl 0.01"}
            command = ours(folder, source, f"'gaussian({sigma})'")
            yield Case(f"{ending}, gaussian({sigma})", command, peers, pictures_agree(folder, source.name))


def other_filters(folder, size, real):
    photo(*size, real).save(source := folder / "photo.jpg", quality=92)
    for kernel, script in (("sobel", OPENCV_EDGES), ("'unsharp(2, 0.7)'", OPENCV_UNSHARP)):
        (folder / "script.py").write_text(script)
        peers = {"OpenCV": f"{PYTHON} {folder}/script.py {source} {folder}/OpenCV/photo.jpg"}
        yield Case(f"jpg, {kernel}", ours(folder, source, kernel), peers, pictures_agree(folder, "photo.jpg"))


def other_pictures(folder, size, real):
    import pillow_heif

    pillow_heif.from_pillow(photo(*size, real)).save(folder / "phone.heic", quality=60)
    photo(640, 480, real).save(folder / "small.jpg", quality=92)
    kernel = write_kernel(folder, 5)
    for name in ("phone.heic", "small.jpg"):
        target = Path(name).with_suffix(".jpg").name
        peers = {"vips": f"vips conv {folder}/{name} '{folder}/vips/{target}[Q=92,subsample-mode=on]' {kernel}.mat"}
        yield Case(f"{name}, 5x5", ours(folder, folder / name, f"{kernel}.csv"), peers, pictures_agree(folder, target))


def figures(folder, size, real):
    photo(*size, real).save(folder / "photo.jpg", quality=92)
    for name, source in {"4x4": "'1,2,0,3;4,9,6,1;7,3,5,8;2,2,1,0'", "a photo": folder / "photo.jpg"}.items():
        for ending in ("png", "gif", "html"):
            yield Case(
                f"{name}, {ending}", f"{CONVCLI} conv {source} -k sobel-x --figure {folder}/figure.{ending}", {}, None
            )


def model(folder):
    (folder / "script.py").write_text(LITERT)
    command = f"{CONVCLI} run {SAMPLES}/x.npy --model {SAMPLES}/tiny.tflite -o {folder}/ours.npy"
    theirs = f"{PYTHON} {folder}/script.py {SAMPLES}/tiny.tflite {SAMPLES}/x.npy {folder}/theirs.npy"
    yield Case("tiny.tflite", command, {"LiteRT": theirs}, arrays_agree(folder))


def batch(folder, count, size, real):
    (many := folder / "many").mkdir()
    large, kernel = photo(2000, 1500, real), write_kernel(folder, 5)
    for index in range(count):
        large.crop((index * 7, index * 5, index * 7 + size[0], index * 5 + size[1])).save(many / f"{index}.png")
    peers = {
        "vips": f"cd {many}; ls | xargs -P2 -I@ vips conv @ {folder}/vips/@ {kernel}.mat",
        "OpenCV": f"{PYTHON} {folder}/opencv.py {kernel}.csv {folder}/OpenCV {many}/*.png",
    }
    yield Case(
        f"{count} PNGs of {size[0]}x{size[1]}, 5x5",
        ours(folder, many, f"{kernel}.csv"),
        peers,
        pictures_agree(folder, "7.png"),
    )


def tensors(folder, shapes, peer, script, flags):
    (folder / "script.py").write_text(script)
    for x_shape, w_shape in shapes:
        for name, shape in (("x", x_shape), ("w", w_shape)):
            np.save(folder / name, RANDOM.standard_normal(shape, np.float32))
        command = (
            f"ulimit -d 1000000; {CONVCLI} conv {folder}/x.npy --kernel {folder}/w.npy {flags} -o {folder}/ours.npy"
        )
        theirs = f"{PYTHON} {folder}/script.py {folder}/x.npy {folder}/w.npy {folder}/theirs.npy"
        yield Case(f"{x_shape}, {w_shape}", command, {peer: theirs}, arrays_agree(folder))


def start_up(folder):
    photo(640, 480).save(folder / "small.png")
    for words in ("shape --h 4 --fh 2", f"conv {folder}/small.png --kernel ones2x2"):
        yield Case(
            words.split()[0], f"{CONVCLI} {words}", {"import numpy": f"{PYTHON} -c 'import numpy'"}, lambda *_: None
        )


def groups(folder, other, real):
    for name in ("ours", "vips", "OpenCV", "ImageMagick"):
        (folder / name).mkdir()
    (folder / "opencv.py").write_text(OPENCV)
    size, kernel_sizes = ((4272, 2848), (3, 5, 9, 13)) if other else ((4000, 3000), (3, 7, 11, 15))
    layer = ((4, 96, 70, 70), (128, 96, 3, 3)) if other else ((8, 64, 56, 56), (64, 64, 3, 3))
    return {
        "command: start-up": start_up(folder),
        "command: a photo": photos(folder, size, kernel_sizes, real),
        "command: a blur": blurs(folder, size, real),
        "command: edges and sharpening": other_filters(folder, size, real),
        "command: other pictures": other_pictures(folder, size, real),
        "command: a figure": figures(folder, size, real),
        "command: a model": model(folder),
        "command: many files": batch(folder, 150, (600, 512) if other else (640, 480), real),
        "command: a layer": tensors(folder, [layer], "PyTorch", TORCH, "--layout nchw --pad same"),
        "command: a large kernel": tensors(folder, [((4222, 4222), (127, 127))], "SciPy", SCIPY_LARGE, ""),
    }
