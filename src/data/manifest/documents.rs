//! What packing needs to know of a manifest: the size of its blocks, and which rows are parts of one document.

use super::blocks::Manifest;

impl Manifest {
    /// Estimates each block's decoded size from its file's, which a checkpoint knows even of a file that is gone.
    pub(crate) fn block_bytes(&self) -> Vec<u64> {
        let files = self.blocks.chunk_by(|left, right| left.file == right.file);
        let blocks = files.flat_map(|blocks| {
            let rows = blocks[blocks.len() - 1].ids.end - blocks[0].ids.start;
            let row_bytes = self.file_bytes[blocks[0].file] as f64 / rows as f64;
            blocks
                .iter()
                .map(move |block| ((block.ids.end - block.ids.start) as f64 * row_bytes).ceil() as u64)
        });
        blocks.collect()
    }

    /// Whether some file is one document.
    pub(crate) fn has_whole_documents(&self) -> bool {
        self.opened().any(|file| file.fragment.is_one_document())
    }

    /// Returns whether a row begins its document, and whether it ends it. Only a large file's parts do not do both.
    pub(in crate::data) fn document_edges(&self, id: u64) -> (bool, bool) {
        let at = self.blocks.partition_point(|block| block.ids.end <= id);
        let file = self.blocks[at].file;
        if !self.files[file].content().is_some_and(|(opened, _)| opened.fragment.is_one_document()) {
            return (true, true);
        }
        let is_outside = |block: usize| self.blocks.get(block).is_none_or(|block| block.file != file);
        (is_outside(at.wrapping_sub(1)), is_outside(at + 1))
    }
}
