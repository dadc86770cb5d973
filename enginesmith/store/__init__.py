"""The store: the only state that runs share. One logic over a folder or S3."""

from enginesmith.store.records import Record, StageOutput
from enginesmith.store.store import Store, open_store
from enginesmith.store.workarea import open_work_area

__all__ = ["Record", "StageOutput", "Store", "open_store", "open_work_area"]
