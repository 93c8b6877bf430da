"""Prophesee's cameras, through neuromorphic-drivers. Untested on hardware."""

import logging
from dataclasses import replace
from importlib import import_module
from typing import Any

from stream_space.core.events import Events, copy_events, make_events
from stream_space.sources.live.camera_settings import CameraInfo, CameraSettings
from stream_space.sources.live.receiver.batch import POLL_INTERVAL_S, Batches, ReceivedBatch

log = logging.getLogger(__name__)

MODULE, EXTRA = "neuromorphic_drivers", "prophesee"
_RATE_PERIOD_US = 200


def discover_cameras() -> list[tuple[str, str]]:
    """Return each camera's name and serial number."""
    cameras = []
    for device in import_module(MODULE).list_devices():
        if device.serial is None:
            log.warning("Found a %s, but cannot use it: %s", device.name.value, device.error)
        else:
            cameras.append((device.name.value, device.serial))
    return cameras


def read_camera(camera: CameraInfo, camera_settings: CameraSettings) -> Batches:
    driver = import_module(MODULE)
    configuration = (
        _build_configuration(driver, camera, camera_settings) if camera_settings.max_rate else None
    )
    with driver.open(
        configuration=configuration, serial=camera.serial, iterator_timeout=POLL_INTERVAL_S
    ) as device:
        if camera_settings.biases:
            _set_biases(
                device,
                configuration or _build_configuration(driver, camera, camera_settings),
                camera_settings,
            )
        properties = device.properties()
        yield ReceivedBatch(address=camera.address, size=(properties.width, properties.height))
        for _, packet in device:
            batch = ReceivedBatch()
            if packet is not None and (raw := packet.polarity_events) is not None:
                batch.data = make_events(raw["t"], raw["x"], raw["y"], raw["on"]).tobytes()
                batch.event_count = len(raw)
            if packet is not None and packet.polarity_events_overflow_indices is not None:
                batch.incidents["camera overflows"] = len(packet.polarity_events_overflow_indices)
            yield batch


def _set_biases(device: Any, configuration: Any, camera_settings: CameraSettings) -> None:
    """Only an open device reports its bounds, since an EVK4's depend on its factory calibration."""
    bounds = vars(device.biases_bounds())
    camera_settings.check_biases({name: (bound.minimum, bound.maximum) for name, bound in bounds.items()})
    biases = replace(configuration.biases, **camera_settings.biases)
    device.update_configuration(replace(configuration, biases=biases))


def _build_configuration(driver: Any, camera: CameraInfo, camera_settings: CameraSettings) -> Any:
    """Return the default configuration with `max_rate`, which the driver applies only on opening."""
    model = getattr(driver, driver.Name(camera.name).name.lower())
    camera_settings.check_max_rate(is_supported=hasattr(model, "RateLimiter"))
    configuration = model.Configuration()
    if camera_settings.max_rate:
        per_period = round(camera_settings.max_rate * _RATE_PERIOD_US / 1e6)
        configuration.rate_limiter = model.RateLimiter(_RATE_PERIOD_US, per_period)
    return configuration


def decode_batch(batch: ReceivedBatch) -> Events:
    return copy_events(batch.data)
