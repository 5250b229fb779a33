"""Dropout, which does nothing outside training."""

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, check_training_mode, parse_args, refuse, symbolic


@symbolic("aten::dropout", since=9)
@parse_args("v", "f", "b")
def dropout_9(g: GraphContext, x: Value, p: float, train: bool) -> Value:
    if train and p:
        refuse("Dropout is active here, and this opset's Dropout does nothing. Pass training=self.training to it.")
    return x


@symbolic("aten::dropout", since=12)
@parse_args("v", "f", "b")
def dropout_12(g: GraphContext, x: Value, p: float, train: bool) -> Value:
    if not train or not p:
        return x
    check_training_mode(train, "dropout")
    return x * 0 if p == 1 else g.op("Dropout", x, g.constant(p), g.constant(True))


@symbolic("aten::feature_dropout", "aten::alpha_dropout", "aten::feature_alpha_dropout")
@parse_args("v", "f", "b")
def other_dropout(g: GraphContext, x: Value, p: float, train: bool) -> Value:
    if train and p:
        refuse("This kind of dropout is exported in evaluation mode only.")
    return x
