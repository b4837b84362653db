//! The stand-in for [`Bucket`] in a build without object stores. It cannot be opened.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use crate::{Error, Result};

pub enum Bucket {}

impl Bucket {
    pub fn open(_: &str) -> Result<Self> {
        Err(Error::settings("it needs the object-stores feature of epochflow"))
    }

    pub fn list(&self) -> Result<BTreeMap<String, u64>> {
        match *self {}
    }

    pub fn put(&self, _: &str, _: impl Read) -> Result<()> {
        match *self {}
    }

    pub fn get(&self, _: &str, _: u64, _: impl Write) -> Result<()> {
        match *self {}
    }

    pub fn read(&self, _: &str) -> Result<Option<Vec<u8>>> {
        match *self {}
    }

    pub fn remove(&self, _: &str) -> Result<()> {
        match *self {}
    }
}
