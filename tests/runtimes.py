"""Models of one quantised operator, and what LiteRT and ONNX Runtime make of them."""

from typing import NamedTuple

import numpy as np

RESOLVERS = {"tflite": "BUILTIN_REF", "tflite-optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}


class Quantized(NamedTuple):
    values: np.ndarray
    scale: np.ndarray | float
    zero: int = 0
    axis: int = 0


def litert(runtime, operator, options, inputs, constants, output, threads=1):
    """A function that runs the operator. `options` is the name of its table of options, and their values."""
    import flatbuffers
    from ai_edge_litert import interpreter
    from ai_edge_litert import schema_py_generated as schema

    model, graph = schema.ModelT(version=3, buffers=[schema.BufferT()]), schema.SubGraphT(tensors=[])
    for number, each in enumerate([*inputs, *constants, output]):
        is_constant = len(inputs) <= number < len(inputs) + len(constants)
        model.buffers.append(schema.BufferT(data=each.values.ravel().view(np.uint8) if is_constant else None))
        scales = np.float32(each.scale).ravel()
        quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=[each.zero] * len(scales), quantizedDimension=each.axis
        )
        kind = getattr(schema.TensorType, each.values.dtype.name.upper())
        graph.tensors.append(schema.TensorT(list(each.values.shape), kind, number + 1, f"t{number}", quantization))
    last, code = len(graph.tensors) - 1, getattr(schema.BuiltinOperator, operator)
    graph.inputs, graph.outputs = list(range(len(inputs))), [last]
    table, values = options
    graph.operators = [
        schema.OperatorT(
            inputs=list(range(last)),
            outputs=[last],
            builtinOptionsType=getattr(schema.BuiltinOptions, table),
            builtinOptions=getattr(schema, f"{table}T")(**values),
        )
    ]
    model.subgraphs, model.operatorCodes = [graph], [schema.OperatorCodeT(code, builtinCode=code)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    resolver = getattr(interpreter.OpResolverType, RESOLVERS[runtime])
    runner = interpreter.Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=resolver, num_threads=threads
    )
    runner.allocate_tensors()

    def run():
        for number, each in enumerate(inputs):
            runner.set_tensor(number, each.values)
        runner.invoke()
        return runner.get_tensor(last)

    return run


def onnx_runtime(operator, arrays, output_type, **attributes):
    """The operator's result. Only the first array is an input; the others are constants."""
    import onnxruntime
    from onnx import helper, numpy_helper

    names = [f"t{number}" for number in range(len(arrays))]
    source = helper.make_tensor_value_info("t0", helper.np_dtype_to_tensor_dtype(arrays[0].dtype), arrays[0].shape)
    result = helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(np.dtype(output_type)), None)
    constants = [numpy_helper.from_array(np.asarray(each), name) for each, name in zip(arrays, names, strict=True)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **attributes)], "g", [source], [result], constants[1:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"t0": arrays[0]})[0]
