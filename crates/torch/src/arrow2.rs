//! arrow2's arrays as arrow's, through the C data interface.

use arrow::array::{ArrayRef, make_array};
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi};
use arrow2::datatypes::Field;
use arrow2::ffi::{ArrowArray, ArrowSchema, export_array_to_c, export_field_to_c};

use epochflow_core::Result;

/// Converts an array without copying. Its buffers live as long as either array.
pub fn from_arrow2(array: Box<dyn arrow2::array::Array>) -> Result<ArrayRef> {
    let schema = export_field_to_c(&Field::new("", array.data_type().clone(), true));
    let array = export_array_to_c(array);
    // SAFETY: both crates' structs are the interface's, in C's layout, and moving one moves the duty to
    // release it. arrow2 has checked the array, and the schema is that array's.
    let data = unsafe {
        let schema = std::mem::transmute::<ArrowSchema, FFI_ArrowSchema>(schema);
        from_ffi(std::mem::transmute::<ArrowArray, FFI_ArrowArray>(array), &schema)
    };
    Ok(make_array(data?))
}
