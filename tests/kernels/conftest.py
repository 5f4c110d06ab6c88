import pytest
import torch


@pytest.fixture(autouse=True)
def references_on_one_thread():
    """On tensors this small, torch's other threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
