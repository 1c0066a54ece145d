pybind11_add_module(_cuda NO_EXTRAS ../bindings/cuda_module.cpp
                    common/rescale.cu common/rows.cu
                    conv/backward.cu conv/forward.cu conv/frame_sums.cu conv/gated.cu conv/norm.cu
                    conv/reduce.cu conv/short.cu
                    ctc/chunk.cu ctc/forward.cu ctc/head.cu ctc/labels.cu ctc/lattice.cu
                    ctc/reduce.cu
                    tokens/cross_entropy.cu)
# A static runtime, hidden from torch's own, keeps the module independent of torch's CUDA version.
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                       CUDA_VISIBILITY_PRESET hidden)
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
