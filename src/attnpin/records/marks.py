"""Attributes by which another trainer's model tells the layers below its integration what to do."""

# On the spec of a Megatron model: the kind of `Pin` that it needs.
PIN_MARK = "_attnpin_pin"
# On any module of a model that isn't transformers': a function from the list of this rank's parts
# of the model, with their wrappers, to the `Source` of its weight updates.
SOURCE_MARK = "_attnpin_source"
