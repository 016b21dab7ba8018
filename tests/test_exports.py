"""Everything exported explains itself."""

import inspect

import pytest

import arena
import mage_sdk
import trainer
import trainer.credit

EXPORTED = {
    f"{p.__name__}.{name}": getattr(p, name) for p in (mage_sdk, arena, trainer) for name in p.__all__
}
EXPORTED |= {
    f"trainer.credit.{name}": getattr(trainer.credit, name) for name in ("Credit", "Step", "Trajectory")
}


def own_members(thing):
    for owner in thing.__mro__ if inspect.isclass(thing) else ():
        if owner.__module__.startswith(("mage_sdk", "arena", "trainer")):
            for name, member in vars(owner).items():
                is_ours = not name.startswith(("_", "model_"))
                if is_ours and (inspect.isfunction(member) or isinstance(member, property | classmethod)):
                    yield name, member


@pytest.mark.parametrize("name", EXPORTED)
def test_it_has_a_docstring_and_so_has_each_public_method(name):
    thing = EXPORTED[name]
    # A dataclass without a docstring is given its signature as one.
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")
    assert [name for name, member in own_members(thing) if not member.__doc__] == []
