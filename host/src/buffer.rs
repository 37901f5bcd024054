//! Where a block's bytes are in the caller's memory.

/// Memory that a block is stored from. Anything that gives a byte slice is one.
pub trait Source {
    /// Visits the block's pieces in order.
    fn pieces<'a>(&'a self, visit: impl FnMut(&'a [u8]));
}

/// Memory that a block is loaded into, exactly as long as the block. After a miss its contents
/// are undefined.
pub trait Destination {
    /// Visits the block's pieces in order.
    fn pieces_mut<'a>(&'a mut self, visit: impl FnMut(&'a mut [u8]));
}

/// A block in several pieces, such as one for each layer. It need not be cut the same way when it
/// is stored and when it is loaded.
#[derive(Clone, Debug)]
pub struct Scattered<T>(pub Vec<T>);

impl<T: AsRef<[u8]>> Source for T {
    fn pieces<'a>(&'a self, mut visit: impl FnMut(&'a [u8])) {
        visit(self.as_ref());
    }
}

impl<T: AsMut<[u8]>> Destination for T {
    fn pieces_mut<'a>(&'a mut self, mut visit: impl FnMut(&'a mut [u8])) {
        visit(self.as_mut());
    }
}

impl<T: AsRef<[u8]>> Source for Scattered<T> {
    fn pieces<'a>(&'a self, visit: impl FnMut(&'a [u8])) {
        self.0.iter().map(T::as_ref).for_each(visit);
    }
}

impl<T: AsMut<[u8]>> Destination for Scattered<T> {
    fn pieces_mut<'a>(&'a mut self, visit: impl FnMut(&'a mut [u8])) {
        self.0.iter_mut().map(T::as_mut).for_each(visit);
    }
}
