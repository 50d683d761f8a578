from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder):
    """What TensorBoard reads from a log: {tag: {step: value}}."""
    log = EventAccumulator(str(folder)).Reload()
    return {tag: {event.step: event.value for event in log.Scalars(tag)} for tag in log.Tags()["scalars"]}
