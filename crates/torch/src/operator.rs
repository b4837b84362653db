//! Any operator of libtorch's dispatcher, found by name and called with values of any type.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{NonNull, null};
use std::sync::Arc;

use tch::{Device, Tensor};

use crate::shim::outcome;
use epochflow_core::{Error, Result};

unsafe extern "C" {
    fn epochflow_find_operator(
        name: *const c_char,
        overload: *const c_char,
        closure: *mut c_void,
        visit: unsafe extern "C" fn(*mut c_void, *const c_char, bool),
    ) -> *mut c_void;
    fn epochflow_free_operator(operator: *mut c_void);
    fn epochflow_call_operator(
        operator: *mut c_void,
        items: *const Item,
        closure: *mut c_void,
        emit: unsafe extern "C" fn(*mut c_void, *const Item),
    ) -> *const c_char;
}

/// An argument or a result. Types, layouts and memory formats are `Int`s, numbered as in c10.
#[derive(Debug, Default)]
pub enum Value {
    #[default]
    None,
    Tensor(Tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(Arc<str>),
    Device(Device),
    List(Vec<Value>),
}

impl Clone for Value {
    fn clone(&self) -> Self {
        match self {
            Self::None => Self::None,
            Self::Tensor(tensor) => Self::Tensor(tensor.shallow_clone()),
            Self::Int(number) => Self::Int(*number),
            Self::Float(number) => Self::Float(*number),
            Self::Bool(truth) => Self::Bool(*truth),
            Self::Text(text) => Self::Text(text.clone()),
            Self::Device(device) => Self::Device(*device),
            Self::List(items) => Self::List(items.clone()),
        }
    }
}

/// This and [`Item`] mirror the types of operator.cpp.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Tag {
    Default,
    None,
    Tensor,
    Int,
    Float,
    Bool,
    Text,
    Device,
    List,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Item {
    tag: Tag,
    integer: i64,
    number: f64,
    pointer: *const c_void,
}

impl Item {
    fn new(tag: Tag, integer: i64) -> Self {
        Self { tag, integer, number: 0.0, pointer: null() }
    }
}

impl Value {
    /// The items borrow from `self`.
    fn encode(&self, items: &mut Vec<Item>) {
        items.push(match self {
            Self::None => Item::new(Tag::None, 0),
            Self::Tensor(tensor) => Item { pointer: tensor.as_ptr().cast(), ..Item::new(Tag::Tensor, 0) },
            Self::Int(number) => Item::new(Tag::Int, *number),
            Self::Float(number) => Item { number: *number, ..Item::new(Tag::Float, 0) },
            Self::Bool(truth) => Item::new(Tag::Bool, i64::from(*truth)),
            Self::Text(text) => {
                Item { pointer: text.as_ptr().cast(), ..Item::new(Tag::Text, text.len() as i64) }
            }
            Self::Device(Device::Cuda(index)) => Item::new(Tag::Device, *index as i64),
            Self::Device(_) => Item::new(Tag::Device, -1),
            Self::List(list) => Item::new(Tag::List, list.len() as i64),
        });
        if let Self::List(list) = self {
            list.iter().for_each(|value| value.encode(items));
        }
    }

    /// # Safety
    /// The items are results of a call, and their tensors have no owner yet.
    unsafe fn decode(items: &mut impl Iterator<Item = Item>) -> Option<Self> {
        let Item { tag, integer, number, pointer } = items.next()?;
        Some(match tag {
            // SAFETY: the caller vouches for all the items.
            Tag::Tensor => Self::Tensor(unsafe { Tensor::from_ptr(pointer.cast_mut().cast()) }),
            // SAFETY: as above.
            Tag::List => Self::List((0..integer).map_while(|_| unsafe { Self::decode(items) }).collect()),
            Tag::Int => Self::Int(integer),
            Tag::Float => Self::Float(number),
            Tag::Bool => Self::Bool(integer != 0),
            Tag::Default | Tag::None | Tag::Text | Tag::Device => Self::None,
        })
    }
}

/// An argument in an operator's schema.
pub struct Formal {
    pub name: String,
    pub has_default: bool,
}

/// One overload of an operator.
pub struct Operator {
    handle: NonNull<c_void>,
    formals: Vec<Formal>,
}

// SAFETY: the handle is never changed, and any thread may call the dispatcher.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

impl Operator {
    /// Finds an operator such as `aten::add`, with an overload such as `Tensor`. The default overload's name is empty.
    pub fn find(name: &str, overload: &str) -> Option<Self> {
        unsafe extern "C" fn visit(formals: *mut c_void, name: *const c_char, has_default: bool) {
            // SAFETY: `formals` is the list below, and the name is a C string.
            unsafe {
                let name = CStr::from_ptr(name).to_string_lossy().into_owned();
                (*formals.cast::<Vec<Formal>>()).push(Formal { name, has_default });
            }
        }

        let name = CString::new(name).ok()?;
        let overload = CString::new(overload).ok()?;
        let mut formals = Vec::new();
        // SAFETY: the strings and the list outlive the call.
        let handle = unsafe {
            epochflow_find_operator(name.as_ptr(), overload.as_ptr(), (&raw mut formals).cast(), visit)
        };
        Some(Self { handle: NonNull::new(handle)?, formals })
    }

    pub fn formals(&self) -> &[Formal] {
        &self.formals
    }

    /// Calls the operator through the dispatcher, and so under autograd and autocast. `arguments` has an entry for
    /// each formal, and `None` takes its default.
    pub fn call(&self, arguments: &[Option<Value>]) -> Result<Vec<Value>> {
        unsafe extern "C" fn emit(results: *mut c_void, item: *const Item) {
            // SAFETY: `results` is the list below, and the item is live.
            unsafe { (*results.cast::<Vec<Item>>()).push(*item) }
        }

        assert_eq!(arguments.len(), self.formals.len(), "each formal has an argument");
        let mut items = Vec::with_capacity(2 * arguments.len());
        for argument in arguments {
            match argument {
                Some(value) => value.encode(&mut items),
                None => items.push(Item::new(Tag::Default, 0)),
            }
        }
        let mut results = Vec::<Item>::new();
        // SAFETY: the items encode one value for each formal, and `arguments` keeps what they point to alive.
        unsafe {
            let failure = epochflow_call_operator(
                self.handle.as_ptr(),
                items.as_ptr(),
                (&raw mut results).cast(),
                emit,
            );
            let called = outcome(failure).map_err(Error::user);
            let mut results = results.into_iter();
            let values = std::iter::from_fn(|| Value::decode(&mut results)).collect();
            called.map(|()| values)
        }
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        // SAFETY: the shim made the handle, and nothing else has it.
        unsafe { epochflow_free_operator(self.handle.as_ptr()) }
    }
}
