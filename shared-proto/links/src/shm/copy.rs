//! A copy for bytes that no core will read soon.

/// Like `copy_to_nonoverlapping`, but past the CPU's caches. That saves reading the destination
/// first. The bytes are visible to other cores when it returns.
///
/// # Safety
/// As for `copy_to_nonoverlapping`.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn past_caches(from: *const u8, to: *mut u8, length: usize) {
    use std::arch::x86_64::{__m128i, _MM_HINT_T0};
    use std::arch::x86_64::{_mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128};

    const LINE: usize = 64;
    /// The CPU's own prefetcher stops at each page's end.
    const AHEAD: usize = 2 << 10;

    let start = to.align_offset(LINE).min(length);
    let end = length - (length - start) % LINE;
    // SAFETY: every access is within `length`, a prefetch is no access, and the streamed stores
    // are aligned. The fence follows the last of them.
    unsafe {
        from.copy_to_nonoverlapping(to, start);
        from.add(end).copy_to_nonoverlapping(to.add(end), length - end);
        for line in (start..end).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(line + AHEAD).cast());
            for at in (line..line + LINE).step_by(size_of::<__m128i>()) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        _mm_sfence();
    }
}

/// Arm's cores notice a run of stores, and bypass their caches by themselves.
///
/// # Safety
/// As for `copy_to_nonoverlapping`.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn past_caches(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, length) }
}
