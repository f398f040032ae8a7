"""The same vectors, saved in each way that people save them, are read back the same."""

import base64
import bz2
import gzip
import io
import json
import lzma
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from file_helpers import IDS, D, N, X, json_lines, objects, read

from streamgmm.connectors.codecs.rows import MAX_ROW_BYTES
from streamgmm.connectors.files import lines
from streamgmm.errors import InputError

SPARK_VECTOR = pa.struct({"indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())})
TEXT = 'café, "quoted"; more\nline two'


def table(cell=np.ndarray.tolist, name="embedding"):
    return pd.DataFrame({"id": IDS, "text": TEXT, name: [cell(row) for row in X]})


def wide(prefix="e"):
    return pd.DataFrame(X).add_prefix(prefix)


def printed(row):
    return np.array2string(row, precision=12, max_line_width=60)


def as_base64(row):
    return base64.b64encode(row.tobytes()).decode()


def text(make):
    return lambda path: path.write_bytes(make().encode())


def dump(value):
    return text(lambda: json.dumps(value, indent=1))


def packed(compress):
    return lambda path: path.write_bytes(compress(json_lines(objects())))


def arrow(new_writer, vectors):
    def write(path):
        rows = pa.table({"id": IDS, "vector": vectors})
        with new_writer(str(path), rows.schema) as writer:
            writer.write_table(rows, max_chunksize=7)

    return write


def parquet(**columns):
    return lambda path: pq.write_table(pa.table({"id": IDS, **columns}), path, row_group_size=7)


def npy_bytes():
    np.save(buffer := io.BytesIO(), X)
    return buffer.getvalue()


def word2vec():
    return f"{N} {D}\n" + "".join(f"{i} {' '.join(map(str, x))} \n" for i, x in zip(IDS, X, strict=True))


NUMBERED = {
    "half.npy": lambda p: np.save(p, X.astype("f2")),
    "big-endian.npy": lambda p: np.save(p, np.asfortranarray(X.astype(">f8"))),
    "batches-of-one.npy": lambda p: np.save(p, X[:, None]),
    "rows.npy.gz": lambda p: p.write_bytes(gzip.compress(npy_bytes())),
    "no-suffix": lambda p: p.write_bytes(npy_bytes()),
    "with-labels.npz": lambda p: np.savez_compressed(p, x=X, y=np.arange(N)),
    "rows.safetensors": lambda p: safetensors.torch.save_file({"e": torch.tensor(X)}, p),
    "tensor.pt": lambda p: torch.save(torch.tensor(X, requires_grad=True), p),
    "list.pth": lambda p: torch.save(list(torch.tensor(X)), p, _use_new_zipfile_serialization=False),
    "rows.fvecs": lambda p: np.c_[np.full(N, D, np.int32), X.view(np.int32)].tofile(p),
    "arrays.jsonl": lambda p: p.write_bytes(json_lines(X.tolist())),
    "matrix.json": dump(X.tolist()),
    "openai.json": dump({"object": "list", "data": [{"index": 0, "embedding": x} for x in X.tolist()]}),
    "savetxt.txt": lambda p: np.savetxt(p, X, header="made by a script"),
    "aligned.txt": lambda p: np.savetxt(p, X, fmt="%18.12f"),
    "counted.csv": lambda p: np.savetxt(p, np.c_[np.arange(N), X], delimiter=","),
    "projector.tsv": lambda p: np.savetxt(p, X, delimiter="\t"),
    "index.csv": lambda p: pd.DataFrame(X).to_csv(p),
    "shuffled-index.csv": lambda p: pd.DataFrame(X, index=np.arange(N) * 7 % N).to_csv(p),
    "saved-twice.csv": lambda p: wide().reset_index(names="Unnamed: 0").to_csv(p),
    "numbered-header.csv": lambda p: pd.DataFrame(X).to_csv(p, index=False),
    "labelled.csv": lambda p: wide("dim_").assign(year=2020, label=3, price="1,234").to_csv(p, index=False),
    "semicolons.csv": lambda p: wide().to_csv(p, sep=";", decimal=",", index=False),
    "bare-semicolons.csv": lambda p: wide().to_csv(p, sep=";", decimal=",", index=False, header=False),
    "quoted.csv": lambda p: wide().to_csv(p, quoting=1, index=False, lineterminator="\r"),
    "r.txt": lambda p: wide("V").to_csv(p, sep=" ", index_label=False),
    "title.csv": text(lambda: f"Export,2024\n\n{',' * (D - 1)}\n{wide().to_csv(index=False)},,\n\n"),
    "sorted-names.csv": lambda p: wide().sort_index(axis=1).to_csv(p, index=False),
    "bare-labelled.csv": lambda p: wide().assign(kind="cat", end=None).to_csv(p, index=False, header=False),
    "minus-signs.tsv": text(lambda: wide().to_csv(sep="\t", decimal=",").replace("-", "\N{MINUS SIGN}")),
    "wide.parquet": lambda p: wide().set_axis(np.arange(N) * 7 % N).assign(user_id=4).to_parquet(p),
}
NAMED = {
    "ids.npz": lambda p: np.savez(p, vectors=X, ids=IDS),
    "dict.pt": lambda p: torch.save({"embeddings": torch.tensor(X), "ids": IDS, "model": "m"}, p),
    "lists.parquet": lambda p: table().to_parquet(p),
    "named-index.parquet": lambda p: table().set_index("id").rename_axis("doc").to_parquet(p),
    "text-cells.parquet": lambda p: table(printed, "v").to_parquet(p),
    "bytes.parquet": parquet(embedding=[row.tobytes() for row in X]),
    "spark.parquet": parquet(features=pa.array([{"values": row} for row in X.tolist()], SPARK_VECTOR)),
    "stream.arrow": arrow(pa.ipc.new_stream, pa.FixedSizeListArray.from_arrays(X.ravel(), D)),
    "file.feather": arrow(pa.ipc.new_file, pa.FixedShapeTensorArray.from_numpy_ndarray(X)),
    "objects.jsonl": packed(bytes),
    "lines.json": packed(bytes),
    "unterminated.ndjson": packed(bytes.strip),
    "rows.jsonl.gz": packed(gzip.compress),
    "rows.jsonl.bz2": packed(bz2.compress),
    "rows.jsonl.xz": packed(lzma.compress),
    "rows.jsonl.zst": packed(lambda data: pa.compress(data, "zstd", asbytes=True)),
    "rows.jsonl.lz4": packed(lambda data: pa.compress(data, "lz4", asbytes=True)),
    "windows.JSONL": lambda p: p.write_bytes(b"\xef\xbb\xbf" + json_lines(objects(), "\r\n\r\n")),
    "base64.jsonl": lambda p: (
        table(as_base64, "v").assign(sha="ab12" * 16).to_json(p, orient="records", lines=True)
    ),
    "nested.jsonl": lambda p: p.write_bytes(json_lines({"op": "c", "after": row} for row in objects())),
    "records.json": dump(objects()),
    "records.json.gz": lambda p: p.write_bytes(gzip.compress(json.dumps(objects()).encode())),
    "nan-elsewhere.json": dump([row | {"price": float("nan")} for row in objects()]),
    "chroma.json": dump({"ids": IDS, "embeddings": X.tolist()}),
    "by-id.json": dump(dict(zip(IDS, X.tolist(), strict=True))),
    "pandas.json": lambda p: table().to_json(p, double_precision=15),
    "list-in-cell.csv": lambda p: table().to_csv(p),
    "list-in-cell.tsv": lambda p: table().to_csv(p, sep="\t", index=False),
    "array-in-cell.csv": lambda p: table(printed).to_csv(p, index=False),
    "scalars-in-cell.csv": lambda p: table(list).to_csv(p, index=False),
    "postgres.csv": lambda p: table(lambda x: "{" + str(x.tolist())[1:-1] + "}", "v").to_csv(p, index=False),
    "joined.csv": lambda p: table(lambda x: ";".join(map(str, x)), "v").to_csv(p, index=False),
    "capitals.csv": lambda p: table().rename(columns=str.upper).to_csv(p, index=False),
    "wide-with-id.csv": lambda p: pd.DataFrame(X, index=IDS).to_csv(p, index_label="id"),
    "id-last.tsv": lambda p: wide().assign(note="a, b", id=IDS).to_csv(p, sep="\t"),
    "word2vec.vec": text(word2vec),
}
FORMS = NUMBERED | NAMED


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("chunk_bytes", [61, lines.PART_BYTES])
def test_every_form_gives_the_same_rows(name, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "PART_BYTES", chunk_bytes)
    FORMS[name](tmp_path / name)
    batch = read(tmp_path / name, width=None)
    assert batch.errors == {}
    np.testing.assert_allclose(batch.vectors, X, rtol=1e-6)
    assert batch.ids == (IDS if name in NAMED else list(range(N)))


@pytest.mark.parametrize("name", FORMS)
def test_a_damaged_file_gives_rows_or_an_error_that_names_it(name, tmp_path):
    path, rng, messages = tmp_path / name, np.random.default_rng(1), []
    FORMS[name](path)
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(3):
        scrambled = whole.copy()
        scrambled[rng.integers(len(whole), size=4)] = rng.integers(256, size=4)
        for data in (scrambled, whole[: rng.integers(len(whole))]):
            path.unlink()
            path.write_bytes(data.tobytes())
            try:
                batch = read(path)
            except InputError as error:
                messages.append(str(error))
            else:
                assert np.isfinite(np.delete(batch.vectors, list(batch.errors), axis=0)).all()
    assert all(name in message for message in messages)


@pytest.mark.parametrize("name", ["lists.parquet", "list-in-cell.csv", "pandas.json", "base64.jsonl"])
def test_text_is_read_only_when_named(name, tmp_path):
    FORMS[name](tmp_path / name)
    assert read(tmp_path / name).texts is None
    assert read(tmp_path / name, text="Text").texts == [TEXT] * N


@pytest.mark.parametrize(
    ("field", "n_rows"),
    [(None, N), ("data", N), ("data.embedding", N), ("embedding", N), ("data.0.embedding", 1)],
)
def test_paths_into_a_json_document(field, n_rows, tmp_path):
    FORMS["openai.json"](path := tmp_path / "x.json")
    np.testing.assert_array_equal(read(path, embedding=field).vectors, X[:n_rows])


@pytest.mark.parametrize("document", [X[0].tolist(), objects()[0], {"after": objects()[0]}], ids=len)
def test_a_json_document_that_is_one_row(document, tmp_path):
    dump(document)(tmp_path / "x.json")
    np.testing.assert_array_equal(read(tmp_path / "x.json").vectors, X[:1])


def test_bfloat16(tmp_path):
    tensor = torch.tensor(X).bfloat16()
    safetensors.torch.save_file({"x": tensor}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(read(tmp_path / "x.safetensors").vectors, tensor.float())


@pytest.mark.parametrize("n_rows", [1, 2])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("width", [1, 2, D])
def test_the_smallest_tables(n_rows, header, width, tmp_path):
    wide().iloc[:n_rows, :width].to_csv(tmp_path / "x.csv", index=False, header=header)
    np.testing.assert_allclose(read(tmp_path / "x.csv", width).vectors, X[:n_rows, :width], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [("x.jsonl", ""), ("x.jsonl", "\n\n"), ("x.json", "[]"), ("x.csv", ""), ("x.csv", "id,embedding\n")],
)
def test_a_file_with_no_rows(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert len(read(tmp_path / name)) == 0


TWO_VECTORS = pd.DataFrame({"title_vec": X[::-1].tolist(), "body_vec": X.tolist()})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.parquet", TWO_VECTORS.to_parquet),
        ("x.csv", TWO_VECTORS.to_csv),
        ("wide.csv", pd.concat([-wide("title_vec_"), wide("body_vec_")], axis=1).to_csv),
        ("x.npz", lambda p: np.savez(p, title_vec=-X, body_vec=X)),
    ],
)
def test_two_vectors_must_be_told_apart(name, write, tmp_path):
    write(tmp_path / name)
    with pytest.raises(InputError, match=r"title_vec.*body_vec.*--embedding-field"):
        read(tmp_path / name)
    np.testing.assert_allclose(read(tmp_path / name, embedding="body_vec").vectors, X, rtol=1e-6)


REFUSED = {
    "objects.npy": (lambda p: np.save(p, X.astype(object)), "pickled"),
    "object.pt": (lambda p: torch.save(pd.DataFrame(X), p), "not safe"),
    "rows.pkl": (lambda p: p.write_bytes(pickle.dumps(X)), "not in a known format"),
    "images.npy": (lambda p: np.save(p, X.reshape(N, 3, 4)), r"shape \(24, 3, 4\)"),
    "complex.npy": (lambda p: np.save(p, X.astype(complex)), "complex128"),
    "too-wide.npy": (lambda p: np.save(p, np.zeros((1, 70_000), "f2")), "limit is 65,536"),
    "too-wide.csv": (text(lambda: "1.5," * 3_000_000), "65,536"),
    "short.npy": (lambda p: p.write_bytes(npy_bytes()[:-9]), "cut short"),
    "short.parquet": (lambda p: p.write_bytes(table().to_parquet()[:-9]), "cut short"),
    "short.jsonl.gz": (packed(lambda data: gzip.compress(data)[:-20]), "cut short"),
    "short.json": (text(lambda: json.dumps(objects())[:-20]), "not valid JSON"),
    "utf16.csv": (lambda p: wide().to_csv(p, encoding="utf-16"), "save it as UTF-8"),
    "prose.txt": (text(lambda: "Call me\nIshmael\n"), "no column holds numbers"),
    "no-vector.parquet": (parquet(text=IDS), "no field holds a vector: the fields are id, text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["lists.parquet", "list-in-cell.csv", "objects.jsonl", "records.json"])
def test_a_misspelt_id_field_is_refused(name, tmp_path):
    FORMS[name](tmp_path / name)
    with pytest.raises(InputError, match="--id-field is 'idd'"):
        read(tmp_path / name, id="idd")


def test_arrays_that_numpy_cut_short(tmp_path):
    pd.DataFrame({"v": [str(np.linspace(0, 1, 1536))] * 3}).to_csv(tmp_path / "x.csv")
    errors = read(tmp_path / "x.csv", width=None).errors
    assert len(errors) == 3
    assert "the export cut the vector short" in errors[0]


@pytest.mark.parametrize("place", [0, 1, N])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("0.5,0.25", "3 cells"),
        (",".join(["0.5"] * (D + 1)), "14 cells"),
        (",".join(["0.5"] * (D - 1) + ["oops"]), "'oops' is not a number"),
        (",".join(["0.5"] * (D - 1) + [""]), "NaN"),
        (",".join(["0.5"] * (D - 1) + ["1e39"]), "infinite"),
        ("," * (D - 1), "NaN"),
    ],
)
def test_a_bad_row_of_a_csv_keeps_its_place_and_its_id(place, bad, cause, tmp_path):
    rows = wide().set_axis(IDS).to_csv(index_label="id").splitlines()
    rows.insert(place + 1, f"bad,{bad}")
    (tmp_path / "x.csv").write_text("\n".join(rows))
    batch = read(tmp_path / "x.csv")
    assert list(batch.errors) == [place]
    assert cause in batch.errors[place]
    assert batch.ids == [*IDS[:place], "bad", *IDS[place:]]
    np.testing.assert_allclose(np.delete(batch.vectors, place, axis=0), X, rtol=1e-6)


@pytest.mark.parametrize("place", [1, N - 2])
@pytest.mark.parametrize(
    ("separator", "quoting", "bad"),
    [
        (",", 0, 'bad,a,"[0.5, 0.2'),
        (",", 1, '"bad","a","[0.5, 0.2'),
        ("\t", 3, 'bad\t"so he said\t[0.5, 0.25]'),
    ],
)
def test_a_quote_that_is_never_closed_costs_only_its_own_row(place, separator, quoting, bad, tmp_path):
    rows = table().assign(text="a").to_csv(sep=separator, quoting=quoting, index=False).splitlines()
    rows.insert(place + 1, bad)
    (tmp_path / "x.csv").write_text("\n".join(rows))
    batch = read(tmp_path / "x.csv")
    assert batch.ids == [*IDS[:place], "bad", *IDS[place:]]
    assert list(batch.errors) == [place]
    np.testing.assert_allclose(np.delete(batch.vectors, place, axis=0), X, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "are_ids"), [(range(N), False), (range(1, N + 1), True), (range(0, 3 * N, 3), True)]
)
def test_a_database_dump_without_a_header_keeps_its_keys(keys, are_ids, tmp_path):
    table().assign(id=keys).to_csv(tmp_path / "x.tsv", sep="\t", index=False, header=False)
    assert read(tmp_path / "x.tsv").ids == list(map(str, keys) if are_ids else keys)


def test_bad_rows_of_parquet(tmp_path):
    cells = [X[0].tolist(), None, [1.0], [None] * D, X[1].tolist()]
    pq.write_table(pa.table({"id": [2**63 - 1, 1, None, 3, 4], "v": cells}), tmp_path / "x.parquet")
    batch = read(tmp_path / "x.parquet")
    assert batch.ids == [2**63 - 1, 1, 2, 3, 4]
    assert batch.errors == {
        1: "the vector is null (x.parquet, row 1)",
        2: "1 values, but the model has 12 dimensions (x.parquet, row 2)",
        3: "the vector holds NaN (x.parquet, row 3)",
    }
    np.testing.assert_array_equal(batch.vectors[[0, 4]], X[:2])


def test_a_line_over_the_limit_costs_only_its_own_row(tmp_path):
    long_line = b"[" + b"1," * MAX_ROW_BYTES + b"1]\n"
    (tmp_path / "x.jsonl").write_bytes(json_lines(objects(0, 2)) + long_line + json_lines(objects(2, 3)))
    batch = read(tmp_path / "x.jsonl")
    assert batch.ids == [*IDS[:2], 2, IDS[2]]
    assert batch.errors == {2: "longer than the limit of 16 MiB (x.jsonl, row 2)"}
