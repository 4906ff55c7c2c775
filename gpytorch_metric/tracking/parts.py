"""The one place that chooses a tracker's body, motion and scene."""

from .filter.free_body import FreeBody
from .filter.model import Body, Motion
from .filter.nose import NoseMotion
from .filter.state import Settings
from .road.body import RoadBody
from .road.driving import RoadMotion
from .road.street import Street
from .scene.open_scene import OpenScene


def body_and_motion(settings: Settings) -> tuple[Body, Motion]:
    if settings.on_road:
        return RoadBody(), RoadMotion()
    return FreeBody(), NoseMotion() if settings.motion == "nose" else Motion()


def scene_model(settings: Settings) -> OpenScene:
    return Street() if settings.on_road else OpenScene()
