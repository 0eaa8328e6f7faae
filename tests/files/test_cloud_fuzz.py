"""A mutated file either raises ValueError, or gives a cloud whose labelled copy reads back the same."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.cloud_samples import SAVERS, read_content, save_sample, write_copy
from vicinal.files.clouds import read_cloud

EXAMPLE_COUNT = 60
TOKENS = [*(bytes([byte]) for byte in b'",;|\t \n\r#.-019e\0\xff\x80'), b"nan", b"\r\n", b'""', b"\xc2\xa0"]
TEXTS = {
    "header.csv": b'Title\nname,x,y,z,label\n,m,m,m,\n"a,\nb",1.5,2,3,1\n# note\nc,4,5,6,2\nd,7,8,9,\n',
    "commas.txt": b"x;y;z\r\n1,5;2;3\r\n4;5,25;6\r\n7;8;9\r\n",
    "spaces.xyz": b'# x y z name\n 1.5 2 3 "a b"\n4\t5 6 c\n7 8 9 d',
    "plain.pts": b"3\n1.5 2 3 -7 1 2 3\n4 5 6 9 4 5 6\n7 8 9 9 7 8 9\n",
}


def mutate_content(content, rng, keeps_length):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        index, token = rng.randrange(len(content)), rng.choice([*TOKENS, *[rng.randbytes(1)] * 9])
        content[index : index + (len(token) if keeps_length else rng.randrange(3))] = token
    return bytes(content)


@pytest.mark.parametrize("name", [*SAVERS, *TEXTS])
def test_mutated_file_is_rejected_or_copied_consistently(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, rng = TEXTS.get(name) or save_sample(name).read_bytes(), random.Random(name)
    copy_count = 0
    for _ in range(EXAMPLE_COUNT):
        content = mutate_content(original, rng, keeps_length=b"\0" in original)
        field = rng.choice([None, "predicted"])
        try:
            cloud = read_content(content, name)
            cloud.inputs(), cloud.get_metric_positions()
            target = write_copy(cloud, labels := np.arange(len(cloud.positions)) % 5 + 1, field)
        except ValueError as error:
            assert name in str(error), content
            continue
        copy = read_cloud(target)
        assert_array_equal(copy.positions, cloud.positions, str(content))
        if field or copy.labels() is not None:
            assert_array_equal(copy.labels(field), labels, str(content))
        copy_count += 1
    assert copy_count
