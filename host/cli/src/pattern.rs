//! Payloads that follow from their key, so that a reader can check one without having stored it.

use kvdock::BlockId;

/// Each word differs from the one before by a step that the key picks, so bytes of another block,
/// or from another place in this one, do not match.
fn words(id: &BlockId) -> impl Iterator<Item = [u8; 8]> {
    let key = id.key().0;
    let (words, _) = key.as_chunks::<8>();
    let (first, step) = (u64::from_le_bytes(words[1]), u64::from_le_bytes(words[2]) | 1);
    (0u64..).map(move |n| first.wrapping_add(step.wrapping_mul(n)).to_le_bytes())
}

pub fn fill(id: &BlockId, block: &mut [u8]) {
    let (whole, rest) = block.as_chunks_mut::<8>();
    whole.iter_mut().zip(words(id)).for_each(|(chunk, word)| *chunk = word);
    rest.copy_from_slice(&id.key().0[24..][..rest.len()]);
}

pub fn matches(id: &BlockId, block: &[u8]) -> bool {
    let (whole, rest) = block.as_chunks::<8>();
    // No early exit, so that the loop is vectorised.
    let is_same =
        whole.iter().zip(words(id)).fold(true, |so_far, (chunk, word)| so_far & (*chunk == word));
    is_same && id.key().0[24..].starts_with(rest)
}
