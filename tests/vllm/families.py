"""The check of a family in vLLM's own `LLM`: what the trial finds in its layers, and that steers there are right."""

import msgspec
from offline import assert_equals_reference, engine, params, random_ids

from conformance.sites import SiteVectors, steers_everywhere
from steerline_data.sites import Site
from steerline_server.engines.vllm.options import model_info, with_sites
from steerline_server.engines.vllm.payloads import ModelParts
from support.reference import Reference


def assert_family_is_steered(folder, vectors, expected_sites, **options):
    """Returns the description of the model. Layer 1, which is steered, must have attention."""
    reference = Reference(folder)  # first, since vLLM changes the classes of transformers that it runs
    with engine(folder, {"_reads": True}, num_gpu_blocks_override=120, **options) as llm:
        [packed] = llm.collective_rpc("steerline_parts")
        parts = msgspec.msgpack.decode(packed, type=ModelParts)
        info = with_sites(model_info(llm.llm_engine.vllm_config), dict(parts.site_widths))
        assert list(info.site_widths) == expected_sites
        assert parts.has_head

        site_vectors = SiteVectors(vectors, info.width(Site(1, "heads")))
        stream_steers = steers_everywhere(info.heads - 1, [site for site in expected_sites if site != "heads"])
        heads_steers = steers_everywhere(info.heads - 1, ["heads"])
        cases = [([], None), (stream_steers, site_vectors.sets[0]), (heads_steers, site_vectors.sets[1])]
        prompts = [{"prompt_token_ids": random_ids(70, seed=0)}] * len(cases)
        all_params = [params({"steers": steers, "vectors": own_vectors}) for steers, own_vectors in cases]
        for _ in range(2):  # the second time from the prefix cache
            for (steers, _), output in zip(cases, llm.generate(prompts, all_params, use_tqdm=False), strict=True):
                assert_equals_reference(reference, site_vectors.by_name, steers, output)
    return info
