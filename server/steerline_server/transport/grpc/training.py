"""Train's request as a spec, and its results as replies."""

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.training import TrainSpec
from steerline_server.calls.train import Step, TrainedRow
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.grpc.replies import usage_message

_SETTINGS = ("layers", "positions", "steps", "learning_rate", "batch_size", "held_out", "seed", "bos")


def train_spec(message: pb.TrainRequest) -> TrainSpec:
    return TrainSpec(
        **wire.set_fields(message, *_SETTINGS),
        template_options=wire.object_from_wire(message.template_options, "template_options"),
    )


def train_reply(result: Step | TrainedRow, usage: Usage) -> pb.TrainResponse:
    if isinstance(result, Step):
        return pb.TrainResponse(step=wire.message_of(pb.TrainStep, result._asdict()), usage=usage_message(usage))
    return pb.TrainResponse(row=wire.message_of(pb.TrainedRow, result._asdict()), usage=usage_message(usage))
