import os

import accel


class ToyPlatform(accel.Platform):
    name = "toy"
    device_type = "cpu"  # a real vendor gives torch's name for its device
    dist_backend = "gloo"  # and the backend that it has registered with torch
    library_dtypes = ("float32", "int32", "int64")
    masks = ("TOY_VISIBLE_DEVICES",)

    def visible_devices(self) -> list[int]:
        listed = os.environ.get("TOY_VISIBLE_DEVICES", "0,1").split(",")
        return [int(entry) for entry in listed if entry in ("0", "1")]

    def unusable_reason(self) -> str | None:
        if self.visible_devices():
            return None
        return accel.Problem("every toy is masked", cure="Unset TOY_VISIBLE_DEVICES.")

    def describe_device(self, index: int) -> accel.DeviceInfo:
        return accel.DeviceInfo(name="Toy 1000", architecture="toy1", memory=1 << 30)
