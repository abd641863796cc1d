"""What `convcli help TOPIC` says above that topic's flags, and which flags a command's own help lists."""

TOPICS = {
    "windows": (
        "Sizes, strides and dilations take one number, or one per axis. So does --pad, which also takes before "
        "and after for each axis in turn: TOP,BOTTOM,LEFT,RIGHT. The layout says how many axes the window has. "
        "Under one row of kernel, a single row is 1-D."
    ),
    "kernels": (
        "A kernel with the window's axes filters each channel on its own. Weights with an axis for the channels, "
        "or --filters, make a layer, which sums the channels. In an order of axes, o and i are the layer's "
        "outputs and inputs."
    ),
    "pooling": (
        "The window is 2 wide unless given. Padding takes no part, unless --pad-value or --pad-mode gives it a value."
    ),
    "layers": (
        "A layer of run or shape is conv or pool with their flags, dense, flatten, batchnorm, activation NAME, "
        "add or concat. Layers are numbered from 1, and each reads the one before it. In a layer file, # starts a "
        "comment. A model's layers are numbered as 'convcli shape --model FILE' lists them."
    ),
    "input": (
        "Words after a file's name say what it holds: an array's name, a shape, a type, hex, binary, raw, "
        "big-endian, header, no-header or decimal-comma, as in x.bin:int8:1x49x10x1. A layout may leave out n, or "
        "n and c, and CONVCLI_LAYOUT sets its default."
    ),
    "output": (
        "The ending of -o picks the format. Several inputs need a folder. The status is 0 when done, 1 when "
        "--check found a difference, and 2 for an error."
    ),
    "pictures": (
        "Without --pad same a picture shrinks by the kernel's size; the filter command keeps it. The summary says how "
        "values became pixels."
    ),
    "figures": (
        "A figure shows the window on the input, its row of col, the weights and the output; with --dout, the way "
        "back. A .gif slides through the positions. A .png or .svg shows one, that of --explain if given. In an "
        ".html page, pointing at a number lights all that it is tied to. A large input is shown in part."
    ),
    "integers": (
        "Whole inputs and weights give exact whole results, as int32 or int64. A value that does not fit is an error. "
        "In order, an integer layer makes the sums of (x - input zero) * (w - kernel zero), then bias, factor, "
        "rounding, output zero, activation and overflow. With scales or a multiplier the defaults are double, "
        "saturate and the input's type; with --right-shift, floor, error and the sums' type. The kernel's scale and "
        "zero, M, S and N are one value, a list with one per filter, or a file."
    ),
    "checking": (
        "Add --check to the command that describes what your code should compute. A stage is any name that --dump "
        "writes, such as col, acc, dx, dW or 3.out."
    ),
    "training": ("--dout runs the backward pass. Initializers, regularizers and constraints are Keras's."),
}

EVERYDAY = {
    *(
        "--kernel",
        "--filters",
        "--size",
        "--stride",
        "--pad",
        "--pad-mode",
        "--bias",
        "--activation",
        "--mode",
        "--global",
        "--count-pad",
    ),
    *("--layer", "--layer-file", "--model", "--layout", "--output", "--json", "--explain", "--check", "--dout"),
    "--figure",
}
