"""Small models, and what LiteRT and ONNX Runtime make of them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

RESOLVERS = {"tflite": "BUILTIN_REF", "tflite-optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}


class Quantized(NamedTuple):
    values: np.ndarray
    scale: np.ndarray | float
    zero: int = 0
    axis: int = 0


class Tflite:
    """A model that grows by an operator at a time. Tensors are known by their numbers."""

    def __init__(self):
        from ai_edge_litert import schema_py_generated

        self.schema, self.inputs = schema_py_generated, {}
        self.graph = self.schema.SubGraphT(tensors=[], operators=[])
        self.model = self.schema.ModelT(
            version=3, buffers=[self.schema.BufferT()], operatorCodes=[], subgraphs=[self.graph]
        )

    def tensor(self, each, is_constant=True, name=None):
        schema, each = self.schema, each if isinstance(each, Quantized) else Quantized(np.asarray(each), [])
        self.model.buffers.append(schema.BufferT(data=each.values.ravel().view(np.uint8) if is_constant else None))
        scales, number = np.float32(each.scale).ravel(), len(self.graph.tensors)
        zeros = [each.zero] * len(scales)
        quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=each.axis)
        kind = getattr(schema.TensorType, each.values.dtype.name.upper())
        self.graph.tensors.append(
            schema.TensorT(list(each.values.shape), kind, number + 1, name or f"t{number}", quantization)
        )
        return number

    def input(self, each):
        self.inputs[number := self.tensor(each, is_constant=False)] = getattr(each, "values", each)
        return number

    @property
    def x(self):
        """The values of the only input."""
        (values,) = self.inputs.values()
        return values

    def add(self, operator, options, operands, output, name=None):
        """`options` is the name of its table of options, and their values. Only `output`'s type and scale count."""
        schema, (table, values), code = (
            self.schema,
            options or ("NONE", {}),
            getattr(self.schema.BuiltinOperator, operator),
        )
        inputs = [each if type(each) is int else self.tensor(each) for each in operands]
        self.graph.outputs = [self.tensor(output, is_constant=False, name=name)]
        self.graph.operators.append(
            schema.OperatorT(
                len(self.model.operatorCodes),
                inputs,
                self.graph.outputs,
                getattr(schema.BuiltinOptions, table),
                getattr(schema, f"{table}T")(**values) if options else None,
            )
        )
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        return self.graph.outputs[0]

    def packed(self):
        import flatbuffers

        self.graph.inputs, builder = list(self.inputs), flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def runner(self, runtime, threads=1):
        """A function that gives the last output."""
        from ai_edge_litert import interpreter

        resolver = getattr(interpreter.OpResolverType, RESOLVERS[runtime])
        self.last = last = interpreter.Interpreter(
            model_content=self.packed(), experimental_op_resolver_type=resolver, num_threads=threads
        )
        last.allocate_tensors()

        def run():
            for number, values in self.inputs.items():
                last.set_tensor(number, values)
            last.invoke()
            return last.get_tensor(self.graph.outputs[0])

        return run

    def infer_shapes(self):
        """Give each tensor the shape that LiteRT works out. XNNPACK declines some operators without them."""
        self.runner("tflite")
        for details in self.last.get_tensor_details():
            if details["index"] < len(self.graph.tensors):
                self.graph.tensors[details["index"]].shape = details["shape"].tolist()

    def save(self, path):
        self.infer_shapes()
        Path(path).write_bytes(self.packed())


def litert(runtime, operator, options, inputs, constants, output, threads=1):
    """A function that runs one operator."""
    model = Tflite()
    model.add(operator, options, [*map(model.input, inputs), *constants], output)
    return model.runner(runtime, threads)


class Onnx:
    """The same for ONNX. Tensors are known by their names, and the input is x."""

    def __init__(self, x, opset=17, shape=None):
        self.x, self.opset, self.shape, self.nodes, self.constants = x, opset, shape or x.shape, [], []

    def add(self, operator, *operands, name=None, **attributes):
        from onnx import helper, numpy_helper

        names = []
        for each in operands:
            names.append(each if isinstance(each, str) else f"c{len(self.constants)}")
            if not isinstance(each, str):
                self.constants.append(numpy_helper.from_array(np.asarray(each), names[-1]))
        self.nodes.append(helper.make_node(operator, names, [name or f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def proto(self):
        from onnx import helper

        source = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(self.x.dtype), self.shape)
        result = helper.make_empty_tensor_value_info(self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, "g", [source], [result], self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def save(self, path):
        Path(path).write_bytes(self.proto().SerializeToString())
        return path

    def run(self):
        import onnxruntime

        return onnxruntime.InferenceSession(self.proto().SerializeToString()).run(None, {"x": self.x})[0]


def onnx_runtime(operator, arrays, **attributes):
    """One operator's result. Only the first array is an input; the others are constants."""
    model = Onnx(arrays[0])
    model.add(operator, "x", *arrays[1:], **attributes)
    return model.run()
