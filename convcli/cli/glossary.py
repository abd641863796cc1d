"""The terms that a student meets in the output. `convcli help WORD` and docs/glossary.md are both made from them."""

from collections.abc import Sequence
from typing import NamedTuple


class Term(NamedTuple):
    """One entry of the glossary."""

    name: str
    definition: str
    example: str
    """A command that works in a clone of the repository."""
    flags: Sequence[str] = ()
    aliases: Sequence[str] = ()
    """Other words that find this entry."""


GLOSSARY = [
    Term(
        "activation",
        "A function that is applied to the output of a layer, after the bias. For example, relu replaces each "
        "negative value with 0. sigmoid gives values from 0 to 1, and tanh from -1 to 1. softmax gives positive values "
        "that add up to 1. Without an activation, several convolutions in a row would still be one linear operation.",
        "convcli conv '1,5,2' --kernel '1,-1' --activation relu",
        flags=["--activation"],
        aliases=["activation function", "relu", "sigmoid", "tanh", "softmax"],
    ),
    Term(
        "backward pass",
        "The step of training that computes gradients. It starts with dout, the gradient of the output. From that it "
        "computes the gradients of the input (dx), the weights (dW) and the bias (db). Computing the output from "
        "the input is called the forward pass.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --dout ones",
        flags=["--dout", "--grads"],
        aliases=["backward", "backprop", "backpropagation"],
    ),
    Term(
        "batch",
        "Several images that go through a layer together. N is the number of images. Each image is computed on its "
        "own, with the same weights.",
        "convcli shape --n 8 --h 28 --fh 3",
        flags=["--n"],
        aliases=["N", "batch size"],
    ),
    Term(
        "batch normalization",
        "A layer that shifts and scales each channel. It subtracts a mean and divides by a standard deviation. Then "
        "it multiplies by a weight and adds a bias. convcli uses a stored mean and variance, as a trained network "
        "does.",
        "convcli shape --h 8 --c 16 --layer batchnorm",
        flags=["--weights", "--epsilon"],
        aliases=["batchnorm", "batch norm", "batch normalisation"],
    ),
    Term(
        "bias",
        "A number that is added to each sum of a filter. Each filter has its own bias. Training changes the bias, "
        "just as it changes the weights.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --bias 10",
        flags=["--bias", "--use-bias"],
        aliases=["b", "biases"],
    ),
    Term(
        "channel",
        "One of the grids of numbers that make up an image. A colour picture has 3 channels: red, green and blue. A "
        "grey picture has 1. C is the number of input channels. In a table, c0 means channel 0. To type several "
        "channels, write a list of matrices in brackets, as in Python.",
        "convcli show '[[[1,2],[3,4]], [[5,6],[7,8]]]' --layout chw",
        flags=["--c", "--grey"],
        aliases=["C", "c0", "in_channels"],
    ),
    Term(
        "checkerboard",
        "A pattern of high and low values, like a chess board, in the output of a transposed convolution. It appears "
        "when some output cells get more terms than their neighbours. That happens when the kernel size is not a "
        "multiple of the stride. In the example, every input is 1, but the outputs are 1, 2 and 4.",
        "convcli conv '1,1,1;1,1,1;1,1,1' --kernel ones3x3 --transposed --stride 2",
        flags=["--transposed", "--stride"],
        aliases=["checkerboard artifact", "checkerboard pattern"],
    ),
    Term(
        "col",
        "The matrix that im2col makes. Each row holds the values of one window. For example, a 2x2 window has 4 "
        "positions on a 3x3 input, so col has 4 rows of 4 values. The label oh,ow of a row is the row and column of "
        "its output value.",
        "convcli im2col '1,2,0;4,9,6;7,3,5' --size 2",
        flags=["--col"],
    ),
    Term(
        "col2im",
        "The step that puts each row of a matrix back at the place of its window. Where windows overlap, the values "
        "are added. The backward pass uses col2im to turn dcol, the gradient of col, into dx. A transposed "
        "convolution uses it too.",
        "convcli col2im '1,1,1,1;1,1,1,1' --shape 2,3 --size 2",
        aliases=["dcol"],
    ),
    Term(
        "col_W",
        "The weights, written as a matrix with one column for each filter. For example, one 2x2 kernel becomes one "
        "column of 4 values. The product col @ col_W gives all the sums of a convolution.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1'",
    ),
    Term(
        "convolution",
        "An operation that slides a kernel over the input. At each position, it multiplies each input value by the "
        "weight on top of it, and adds up the products. That sum is one output value. A convolutional neural network "
        "(CNN) is built from such layers.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --explain 0,1",
        flags=["--kernel", "--explain"],
        aliases=["cnn", "forward pass", "Conv2D"],
    ),
    Term(
        "cross-correlation",
        "A convolution in which the kernel is not flipped. In mathematics, convolution first rotates the kernel by "
        "180 degrees. PyTorch, Keras and convcli skip that step, but still use the name convolution. Add --flip to "
        "get the mathematical one.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --flip",
        flags=["--flip"],
        aliases=["correlation", "true convolution"],
    ),
    Term(
        "dense layer",
        "A layer in which each output is a weighted sum of all inputs. It is also called a fully connected layer. A "
        "flatten layer usually comes before it, and puts all values of an image into one row.",
        "convcli shape --h 4 --layer flatten --layer 'dense --units 10'",
        flags=["--units"],
        aliases=["dense", "fully connected", "linear layer", "flatten"],
    ),
    Term(
        "depthwise convolution",
        "A convolution in which each filter reads only one input channel. The channels are not mixed. It needs far "
        "fewer weights than an ordinary layer.",
        "convcli shape --h 8 --c 16 --fh 3 --depthwise",
        flags=["--depthwise"],
        aliases=["depthwise"],
    ),
    Term(
        "dilation",
        "The distance between the input cells that a kernel reads. With dilation 2, a kernel of 3 weights reads the "
        "cells 0, 2 and 4. So it covers a larger area with the same number of weights. Dilation 1 is an ordinary "
        "convolution.",
        "convcli conv '1,2,3,4,5,6' --kernel ones1x3 --dilation 2",
        flags=["--dilation"],
        aliases=["dilated convolution", "atrous"],
    ),
    Term(
        "dout",
        "The gradient of the output. It has one number for each output value, which says how fast the loss grows "
        "when that value grows. In a network, dout comes from the next layer. With --dout ones, the loss is the sum "
        "of all outputs.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --dout '1,2;3,4'",
        flags=["--dout"],
        aliases=["upstream gradient", "output gradient"],
    ),
    Term(
        "dtype",
        "The type of the numbers in an array. For example, uint8 holds the integers from 0 to 255, as most pictures "
        "do. int8 holds -128 to 127. The integers that you type are int64, which holds up to 18 digits. float32 holds "
        "fractions, with about 7 correct digits.",
        "convcli show random:int8:4x4",
        flags=["--dtype", "--overflow"],
        aliases=["number type", "data type", "type", "int8", "uint8", "int32", "int64", "float32", "float64"],
    ),
    Term(
        "exercise",
        "A figure whose results are left empty, for you to fill in. Add --blank to make one. The same command without "
        "--blank makes the solution. To test your own answer, type it as a matrix after --check.",
        "convcli conv random:4x4 --kernel random:2x2 --figure a.png --blank --no-col",
        flags=["--blank", "--col", "--check"],
        aliases=["homework", "solution", "worksheet"],
    ),
    Term(
        "feature map",
        "One channel of the output of a layer. Each filter makes one feature map. A large value shows a place where "
        "the input looks like the pattern in that filter.",
        "convcli conv samples/photo.jpg --filters 4 --size 3 --grid -o maps.png",
        flags=["--filters", "--grid"],
        aliases=["map", "activation map"],
    ),
    Term(
        "filter",
        "The weights that make one output channel. A filter has one kernel for each input channel, and it adds up "
        "their results. For example, a 5x5 filter on 3 channels has 75 weights. FN is the number of filters. In a "
        "table, f0 means filter 0.",
        "convcli shape --h 32 --c 3 --fh 5 --filters 6",
        flags=["--filters"],
        aliases=["FN", "f0", "out_channels"],
    ),
    Term(
        "gradient",
        "A number that says how fast the loss grows when one value grows. The loss measures how wrong a network is, "
        "and training tries to make it small. dx holds the gradients of the input, dW those of the weights, and db "
        "those of the bias.",
        "convcli conv '1,2,0;4,9,6' --kernel '1,0;0,-1' --dout ones --explain dW:0,0",
        flags=["--dout", "--grads"],
        aliases=["dx", "dW", "db", "loss"],
    ),
    Term(
        "groups",
        "A way to split a layer into smaller, separate layers. With 2 groups, the first half of the filters reads "
        "only the first half of the channels. The second half reads the rest. The layer then needs half as many "
        "weights.",
        "convcli shape --h 8 --c 4 --fh 3 --filters 6 --groups 2",
        flags=["--groups"],
        aliases=["grouped convolution"],
    ),
    Term(
        "im2col",
        "A way to compute a convolution as one matrix product. The name means image to columns. It copies each "
        "window of the input into one row of a matrix, called col. The weights become a second matrix, col_W. Then "
        "col @ col_W gives the sums for all windows at once.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1'",
        flags=["--algorithm"],
        aliases=["unfold"],
    ),
    Term(
        "initializer",
        "The rule that chooses the weights of a layer before training. Most initializers choose small random "
        "numbers. convcli uses one when you give --filters and --size but no --kernel.",
        "convcli conv '1,2,0;4,9,6' --filters 1 --size 2 --kernel-initializer ones",
        flags=["--kernel-initializer", "--bias-initializer", "--seed"],
        aliases=["glorot", "glorot_uniform", "he_normal"],
    ),
    Term(
        "kernel",
        "A small grid of numbers that slides over the input. The numbers are called weights. They decide what the "
        "convolution does, such as blurring or finding edges. FH and FW are the height and the width of the kernel. "
        "--kernel gives the weights, and --size gives only their size.",
        "convcli kernels sobel-x",
        flags=["--kernel", "--size"],
        aliases=["weights", "W", "FH", "FW", "kernel size"],
    ),
    Term(
        "layer",
        "One step of a neural network, such as a convolution or pooling. It takes a tensor and gives a new tensor. A "
        "network is a list of layers, in which each layer usually reads the output of the one before it.",
        "convcli shape --h 28 --layer 'conv --size 5 --filters 6' --layer pool",
        flags=["--layer", "--layer-file"],
        aliases=["network"],
    ),
    Term(
        "layout",
        "The order of the axes of a tensor. N is the number of images, C is the channels, H is the height and W is "
        "the width. PyTorch uses nchw, or channels first. Keras uses nhwc, or channels last. For example, one colour "
        "picture of 8x8 pixels has the shape (1, 3, 8, 8) in nchw.",
        "convcli show samples/x.npy --layout nchw",
        flags=["--layout", "--kernel-layout", "--output-layout"],
        aliases=["nchw", "nhwc", "channels first", "channels last", "H", "W"],
    ),
    Term(
        "learning rate",
        "The size of one training step. Each weight moves against its gradient: the new W is W - rate * dW. This "
        "method is called gradient descent.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --dout ones --lr 0.1",
        flags=["--lr"],
        aliases=["gradient descent"],
    ),
    Term(
        "matrix product",
        "The product of two matrices, written A @ B. Each result comes from one row of A and one column of B. "
        "Multiply them value by value, and add up. For example, the row 1, 2 and the column 3, 4 give 1*3 + 2*4 = "
        "11.",
        "convcli conv '1,2' --kernel '3,4' --steps",
        aliases=["@", "matmul", "matrix multiplication", "gemm"],
    ),
    Term(
        "multiply-adds",
        "A measure of how much work a layer does. One multiply-add multiplies an input value by a weight, and adds "
        "the product to a sum. For example, a 3x3 kernel on one channel needs 9 for each output value. They are also "
        "called MACs. One MAC is usually counted as 2 FLOPs.",
        "convcli shape --h 32 --c 3 --fh 3 --filters 16",
        aliases=["macs", "flops"],
    ),
    Term(
        "output size",
        "The height OH and the width OW of the output. For example, a window of 3 has 5 positions on an input of 7. "
        "The rule is OH = (H + 2P - FH) / S + 1, rounded down. H is the input height, P is the padding, FH is the "
        "kernel height, and S is the stride.",
        "convcli shape --H 7 --FH 3 --S 2 --P 1",
        flags=["--h", "--fh", "--pad", "--stride"],
        aliases=["OH", "OW", "oh,ow", "output shape"],
    ),
    Term(
        "padding",
        "A border of extra cells around the input. The cells usually hold 0. Without padding, a 3x3 kernel turns a "
        "5x5 input into a 3x3 output. With --pad 1, the output stays 5x5. You can also give a name. 'valid' adds "
        "nothing. 'same' keeps the size when the stride is 1. If that needs an odd number of cells, 'same' puts the "
        "extra one at the end, and 'same-lower' at the start. 'causal' puts all cells at the start. 'full' adds "
        "enough for every position where the kernel touches the input.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel ones3x3 --pad 1",
        flags=["--pad", "--pad-mode", "--pad-value"],
        aliases=["P", "same", "valid", "same-lower", "full", "causal", "zero padding"],
    ),
    Term(
        "parameters",
        "The numbers that a layer learns in training: its weights and its biases. For example, 6 filters of 5x5 on 3 "
        "channels have 6*3*5*5 = 450 weights. With 6 biases, that makes 456 parameters.",
        "convcli shape --h 32 --c 3 --fh 5 --filters 6",
        aliases=["params"],
    ),
    Term(
        "pooling",
        "A layer that keeps one value from each window, which makes the image smaller. Max pooling keeps the largest "
        "value. Average pooling keeps the average. Pooling has no weights, and it works on each channel on its own.",
        "convcli pool '1,2,0,3;4,9,6,1' --size 2",
        flags=["--mode", "--size", "--global"],
        aliases=["max pooling", "average pooling", "maxpool", "avgpool", "MaxPool2d", "MaxPooling2D", "AvgPool2d"],
    ),
    Term(
        "quantization",
        "Storing real numbers as small integers, to save memory and time. The rule is real value = scale * (integer "
        "- zero point). For example, with scale 0.5 and zero point 10, the integer 14 stands for 2. A quantized "
        "layer adds its products in a large integer, the accumulator. Then it scales the sum back to a small "
        "integer.",
        "convcli conv '100,50' --kernel '3,2' --right-shift 2 --dtype int8",
        flags=["--input-scale", "--input-zero", "--kernel-scale", "--output-scale", "--output-zero"],
        aliases=["quantisation", "quantized", "zero point", "accumulator", "acc"],
    ),
    Term(
        "random",
        "Write random:4x4 in place of a file to get a 4x4 array of random digits from 0 to 9. With an integer type, "
        "as in random:int8:4x4, you get any values of that type. With a float type, you get values from the standard "
        "normal distribution. The same command always gives the same values. Change the seed to get others.",
        "convcli conv random:4x4 --kernel random:2x2 --seed 1",
        flags=["--seed"],
        aliases=["random values"],
    ),
    Term(
        "receptive field",
        "The area of the input that can change one output value. After one 3x3 convolution, it is 3x3. After two, it "
        "is 5x5, and after three, 7x7. Stride, pooling and dilation make it grow faster.",
        "convcli shape --h 32 --layer 'conv --size 3' --layer 'conv --size 3'",
    ),
    Term(
        "stride",
        "The number of cells that the window moves in each step. With stride 1, the window visits every position. "
        "With stride 2, it skips every second position, so the output is about half as high and half as wide.",
        "convcli conv '1,2,3,4,5,6' --kernel ones1x2 --stride 2",
        flags=["--stride"],
        aliases=["S", "step"],
    ),
    Term(
        "tensor",
        "An array of numbers with any number of axes. A list has one axis, and a matrix has two. The shape gives the "
        "size along each axis. For example, the shape (2, 3) means 2 rows and 3 columns. Positions are counted from "
        "0.",
        "convcli show '1,2,3;4,5,6'",
        aliases=["array", "matrix", "shape", "axis", "axes"],
    ),
    Term(
        "tolerance",
        "The largest difference that --check still accepts. For integers it is 0, so your values must be exactly "
        "right. For fractions it is a little more than 0, because computers round them. If you rounded your answer "
        "to two decimal places, add --atol 0.01.",
        "convcli pool '1,2,2' --mode avg --size 1,3 --check 1.67 --atol 0.01",
        flags=["--atol", "--rtol"],
        aliases=["allowed difference"],
    ),
    Term(
        "transposed convolution",
        "A layer that makes an image larger. It multiplies the whole kernel by one input value, and adds that copy "
        "to the output. It does this for each input value. Where the copies overlap, they add up. It is also called "
        "deconvolution, but it does not undo a convolution.",
        "convcli conv '1,2;3,4' --kernel ones2x2 --transposed",
        flags=["--transposed", "--output-padding"],
        aliases=["transposed", "deconvolution", "deconv", "upsampling", "stamp"],
    ),
    Term(
        "window",
        "The part of the input that lies under the kernel at one position. Each window gives one output value for "
        "each filter. A cell is one place in a window or in any other grid of numbers.",
        "convcli conv '1,2,0;4,9,6;7,3,5' --kernel '1,0;0,-1' --figure window.gif",
        flags=["--size", "--stride", "--figure"],
        aliases=["patch", "sliding window", "cell"],
    ),
]
