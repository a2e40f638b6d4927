"""The graphs of all the programs that a checkpoint needs."""

from aotpack.builder.capture.decoder import capture_decoder
from aotpack.builder.capture.encoder import capture_encoder
from aotpack.builder.capture.export import capture
from aotpack.builder.capture.head import capture_head
from aotpack.builder.graph import Graph, width_of
from aotpack.builder.passes.simplify import simplify
from aotpack.builder.source.checkpoint import Checkpoint


def capture_programs(checkpoint: Checkpoint) -> dict[str, Graph]:
    """The first takes the tokens."""
    if vision := checkpoint.vision:
        tower = capture("vision", checkpoint, vision.call_tower, vision.inputs())
        decoder = capture_decoder(checkpoint, sum(map(width_of, tower.outputs)))
        graphs = {"decoder": decoder, "vision": tower}
    elif checkpoint.is_encoder:
        graphs = {"encoder": capture_encoder(checkpoint)}
    else:
        graphs = {"decoder": capture_decoder(checkpoint)}
    if checkpoint.pooling:
        body = next(iter(graphs.values()))
        if head := capture_head(checkpoint, width_of(body.outputs[0])):
            graphs["head"] = head
    for name, graph in graphs.items():
        simplify(name, graph)
    return graphs
