"""Naming JAX's devices, and describing how an array is spread over several of them.

A device's name is its platform and its index, such as "gpu:1". The first CPU device is just "cpu". A *mesh* is a grid
of devices with named axes. A `Sharding` is optrace's description of a mesh and of an array on it. Its `mesh` has each
axis's name and size, its `devices` has the devices' indices, and its `split` has the mesh axes that split each of the
array's dimensions. Raising `Unsupported` makes optrace skip a recorded call, with that reason.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from optrace import Unsupported
from optrace.model.protocols import Sharding


def device_name(device: Any) -> str:
    index = _index_of(device)
    return "cpu" if (device.platform, index) == ("cpu", 0) else f"{device.platform}:{index}"


def _index_of(device: Any) -> int:
    return jax.devices(device.platform).index(device)


def find_device(name: str) -> Any:
    """Return the device with this name. Raises `Unsupported` if there is none."""
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(f"JAX has no device {name} here; choose one with --device") from error


def platform_of(mesh: Any) -> str:
    """Return the platform of the mesh's devices, such as "gpu"."""
    return str(mesh.devices.flat[0].platform)


def describe_sharding(mesh: Any, spec: Any = ()) -> Sharding:
    """Return the description of a mesh, and of the `PartitionSpec` that splits an array over it."""
    axes = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return Sharding(
        mesh=tuple((str(name), size) for name, size in mesh.shape.items()),
        devices=tuple(map(_index_of, mesh.devices.flat)),
        split=tuple(map(_axis_names_in, spec)),
        explicit_axes=tuple(str(name) for name, axis_type in axes if axis_type == AxisType.Explicit),
    )


def _axis_names_in(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes in one entry of a `PartitionSpec`, which is None, a name or a tuple of names."""
    if entry is None:
        return ()
    return tuple(map(str, entry)) if isinstance(entry, tuple) else (str(entry),)


def build_mesh(sharding: Sharding, platform: str) -> Mesh:
    """Return the described mesh, on this platform's devices. Raises `Unsupported` if there are too few."""
    available = jax.devices(find_device(platform).platform)
    if max(sharding.devices, default=0) >= len(available):
        raise Unsupported(
            f"the call needs {max(sharding.devices) + 1} {platform} devices, and JAX has {len(available)} here; "
            f"--device {platform}:0 puts its arrays on one"
        )
    sizes = dict(sharding.mesh)
    devices = np.array([available[index] for index in sharding.devices]).reshape(tuple(sizes.values()))
    axis_types = tuple(AxisType.Explicit if name in sharding.explicit_axes else AxisType.Auto for name in sizes)
    return Mesh(devices, tuple(sizes), axis_types=axis_types)


def build_sharding(sharding: Sharding, platform: str, shape: tuple[int, ...]) -> NamedSharding:
    """Return JAX's sharding for an array of this shape. Raises `Unsupported` if the shape does not split evenly."""
    mesh = build_mesh(sharding, platform)
    part_counts = [math.prod(mesh.shape[name] for name in names) for names in sharding.split]
    if len(part_counts) > len(shape) or any(size % count for size, count in zip(shape, part_counts, strict=False)):
        raise Unsupported(f"the shape {list(shape)} cannot be split into {part_counts} equal parts")
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in sharding.split)))


def mesh_to_json(mesh: Any) -> dict[str, Any]:
    """Return a mesh as plain data, from which `mesh_from_json` rebuilds it."""
    sharding = describe_sharding(mesh)
    return {
        "platform": platform_of(mesh),
        "axes": dict(sharding.mesh),
        "devices": list(sharding.devices),
        "explicit_axes": list(sharding.explicit_axes),
    }


def mesh_from_json(fields: dict[str, Any]) -> Mesh:
    """Rebuild a mesh from plain data. If the recorded platform is not JAX's default here, use the host's devices."""
    sharding = Sharding(
        mesh=tuple(fields["axes"].items()),
        devices=tuple(fields["devices"]),
        split=(),
        explicit_axes=tuple(fields["explicit_axes"]),
    )
    return build_mesh(sharding, fields["platform"] if fields["platform"] == jax.default_backend() else "cpu")
