"""What `plain_results` gives in place of an instance of a library's class."""

from typing import Any

from torch.utils import _pytree as pytree


class Fields(dict[Any, Any]):
    """A dict whose items can also be read as attributes, and by position among those that are not None."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field '{name}'. It has {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(value for value in self.values() if value is not None)[key]
        return super().__getitem__(key)


pytree.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, names: Fields(zip(names, values, strict=True)),
    flatten_with_keys_fn=lambda fields: ([(pytree.MappingKey(name), x) for name, x in fields.items()], list(fields)),
)
