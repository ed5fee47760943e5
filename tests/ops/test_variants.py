import pytest

from tests.ops.factories import every_instruction_set, relative_error
from tests.ops.variants import VARIANTS


@every_instruction_set
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_the_reference(isa, name):
    assert relative_error(isa, *VARIANTS[name]) < 1e-6
