pybind11_add_module(_cuda NO_EXTRAS ../bindings_cuda.cpp ctc_forward.cu ctc_labels.cu
                    ctc_lattice.cu ctc_reduce.cu rows.cu cross_entropy.cu ctc_chunk.cu
                    ctc_head.cu rescale.cu
                    conv_forward.cu conv_backward.cu conv_frame_sums.cu conv_norm.cu
                    conv_reduce.cu conv_short.cu conv_gated.cu)
# A static runtime, hidden from torch's own, keeps the module independent of torch's CUDA version.
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                       CUDA_VISIBILITY_PRESET hidden)
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
