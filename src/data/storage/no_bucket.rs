//! What stands for [`Bucket`] in a build without object stores. It cannot be opened.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use crate::{Error, Result};

pub(crate) enum Bucket {}

impl Bucket {
    pub(crate) fn open(_: &str) -> Result<Self> {
        Err(Error::settings("it needs the object-stores feature of epochflow"))
    }

    pub(crate) fn list(&self) -> Result<BTreeMap<String, u64>> {
        match *self {}
    }

    pub(crate) fn put(&self, _: &str, _: impl Read) -> Result<()> {
        match *self {}
    }

    pub(crate) fn get(&self, _: &str, _: u64, _: impl Write) -> Result<()> {
        match *self {}
    }

    pub(crate) fn remove(&self, _: &str) -> Result<()> {
        match *self {}
    }
}
